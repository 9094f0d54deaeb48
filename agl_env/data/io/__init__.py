"""File format parsers."""

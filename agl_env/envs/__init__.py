"""Gymnasium environments, their spaces and rendering."""

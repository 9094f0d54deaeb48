"""Encoders whose weights come from a checkpoint."""

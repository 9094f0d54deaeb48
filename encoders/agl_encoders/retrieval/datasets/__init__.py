"""Retrieval datasets: drone-satellite pairs and captioned images."""

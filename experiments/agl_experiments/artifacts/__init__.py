"""Readers and writers of output directories."""

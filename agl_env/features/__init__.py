"""Feature extraction and its disk cache."""

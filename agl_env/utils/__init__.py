"""Array dispatch, caching, progress bars, random streams and import helpers."""

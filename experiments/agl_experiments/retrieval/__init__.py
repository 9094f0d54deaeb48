"""The jobs behind `agl piis` and `agl unigeo`."""

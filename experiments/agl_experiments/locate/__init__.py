"""Locate a photo or a text in the user's own imagery: `agl locate` and `Navigator`."""

"""The Python API: the commands, for plugins and policies that are Python objects."""

"""Dataset loaders, the catalog that resolves a `data` spec to one, and downloads."""

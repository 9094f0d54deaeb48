"""Scenes and their sources: raster decoding, datasets, splits and augmentation."""

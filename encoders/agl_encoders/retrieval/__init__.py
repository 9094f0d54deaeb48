"""Datasets, ranking metrics and losses that PIIS and UniGeo share."""

"""The three training stages of UniGeo."""

"""PIIS: cross-view encoders that reweight their features by frequency band."""

"""Matchers compute a short evidence vector from the cue and the observed patch only."""

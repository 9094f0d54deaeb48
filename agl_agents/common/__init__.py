"""Rollouts, layers and trajectory sampling that agents share."""

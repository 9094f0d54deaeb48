"""Training utilities that agents and encoders share."""

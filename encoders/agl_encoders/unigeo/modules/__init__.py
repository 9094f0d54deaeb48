"""The networks and prompts of UniGeo."""

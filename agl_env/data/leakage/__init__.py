"""Detection of what inflates scores: no-data borders, and imagery shared between splits."""

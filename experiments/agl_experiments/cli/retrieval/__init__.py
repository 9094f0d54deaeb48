"""The subcommands of the retrieval models."""

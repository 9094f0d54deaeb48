"""The `agl` command: one module per subcommand."""

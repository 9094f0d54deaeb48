"""The subcommands that apply or share a trained run."""

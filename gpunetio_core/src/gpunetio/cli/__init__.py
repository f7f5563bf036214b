"""The `gpunetio` command. Each module adds one subcommand."""

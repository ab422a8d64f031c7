"""The subcommands of `cute-lowbit` that have no package of their own."""

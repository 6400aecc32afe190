"""The `fastmm` command, with one file for each subcommand."""

"""The commands of `fastmm`, one to a file. Each imports torch only when it runs, so that `--help` is quick."""

"""The parts of `gpu_check.py`. Each is a function that takes a `Context` and adds rows to its table."""

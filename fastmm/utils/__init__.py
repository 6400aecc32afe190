"""What every layer uses: logging, errors, files, patching, the GPU, and compatibility with transformers."""

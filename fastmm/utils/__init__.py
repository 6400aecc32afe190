"""What every layer uses: logging, patching, the GPU, and the differences between releases of transformers."""

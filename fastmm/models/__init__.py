"""The model itself: loading it, adding LoRA, its faster layers, and finding its parts."""

"""Loading a checkpoint, adding LoRA, and finding the parts of a model."""

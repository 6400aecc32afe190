"""What fastmm adds to any `transformers.Trainer`: arguments, callbacks, the data loader and recovery."""

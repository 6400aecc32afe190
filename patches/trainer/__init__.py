"""What fastmm adds to any `transformers.Trainer`: arguments, the data loader, checks for faults, and recovery."""

"""`Policy`, which samples from a model and scores its completions for any training loop. Nothing here imports TRL."""

"""What only GRPO has: its config, dynamic sampling, and skipping the rows that have no advantage."""

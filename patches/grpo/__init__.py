"""What only GRPO has: dynamic sampling."""

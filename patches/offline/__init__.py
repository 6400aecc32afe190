"""TRL's trainers of given completions."""

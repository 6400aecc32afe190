"""Small repairs that keep older scripts and users' installed packages working."""

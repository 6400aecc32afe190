"""What `fastmm train` knows about a run: its configuration, the record in its checkpoints, and whether it resumes."""

"""What `train` and `prune` share, from claiming the folder to the report."""

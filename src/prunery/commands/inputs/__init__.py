"""A run's model and images, read and checked before any training."""

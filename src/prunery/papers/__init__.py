"""The two published systems, with their sweeps and statistics."""

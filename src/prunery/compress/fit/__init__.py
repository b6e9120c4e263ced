"""What `fit` gives the search: nets to start from, a clock, and the way to each candidate."""

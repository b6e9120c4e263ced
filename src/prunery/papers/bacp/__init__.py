"""BaCP, its baseline and its control."""

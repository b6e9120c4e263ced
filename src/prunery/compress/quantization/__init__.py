"""From a float32 model to one that runs in 16-bit integers, with no training."""

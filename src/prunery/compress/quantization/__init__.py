"""From a float32 model to one that runs in integers, with no training."""

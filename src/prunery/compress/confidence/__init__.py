"""Calibrating a model file's probabilities, and choosing when it is "not sure"."""

"""From a trained module to a small file: build, quantise, measure and search."""

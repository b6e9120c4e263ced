"""Decoding and preprocessing. Imports no torch."""

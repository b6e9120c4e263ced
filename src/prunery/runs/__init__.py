"""The run folder. Imports no torch."""

"""The operations, passes over them, and the model file. Imports no torch."""

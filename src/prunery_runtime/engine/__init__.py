"""From the graph to native code. Imports no torch."""

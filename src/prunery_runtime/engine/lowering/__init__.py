"""Stage 1: from the graph to steps on numbered planes. Knows no processor."""

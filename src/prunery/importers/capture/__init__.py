"""Between the graph and torch or ONNX."""

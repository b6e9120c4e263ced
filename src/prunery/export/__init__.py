"""Models out: C, WebAssembly, ONNX and torch."""

"""From an ONNX file to a trainable module."""

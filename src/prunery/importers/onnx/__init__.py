"""From an ONNX file to a trainable module.

The rules are our own, since onnx2torch (1.5.15) never looks at an attribute that it does not
expect, and onnx2pytorch (0.6.0) drops Resize's.
"""

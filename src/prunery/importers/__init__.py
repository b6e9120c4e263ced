"""Models in: torch modules, ONNX files, timm, torchvision and Hugging Face."""

"""Compile time and step time beside onnx-ad, onnxruntime-training and PyTorch."""

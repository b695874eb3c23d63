"""Builds ONNX graphs. Nothing here knows TorchScript."""

"""Turning a torch policy into one that ONNX Runtime plays, in processes that need no torch."""

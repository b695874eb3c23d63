"""Follows a TorchScript graph, and builds the ONNX graph that does the same.

Whatever is the same for all inputs is computed on the spot: modules, strings, ranks, lists of
known length. The rest becomes nodes. The original runs alongside on a few inputs, the *worlds*,
whose values give dtypes and ranks and tell which results are views.
"""

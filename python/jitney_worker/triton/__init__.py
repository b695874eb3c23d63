"""Runs a `model.py` that was written for the Python backend of Triton."""

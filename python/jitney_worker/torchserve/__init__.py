"""Runs the handler of a TorchServe archive."""

"""Turns FX graphs of ATen operators into TorchScript, which is the engine's one way in."""

"""Reads, freezes, matches and cuts TorchScript graphs, for export, quantization and splitting."""

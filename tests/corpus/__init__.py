"""Small models of the kinds that people save, for the ONNX export's tests and its benchmark."""

from corpus import control, sequences, vision  # noqa: F401
from corpus.entries import ENTRIES, Entry, files

__all__ = ["ENTRIES", "Entry", "files"]

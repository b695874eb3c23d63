"""Loading, saving and describing models."""

from jitney.model.loading import load
from jitney.model.model import Model, NameMapping, require_model, require_torchscript

__all__ = ["Model", "NameMapping", "load", "require_model", "require_torchscript"]

"""Loading, saving and describing models."""

from jitney.model.loading import load
from jitney.model.model import Alias, Model, require_model, require_torchscript

__all__ = ["Alias", "Model", "load", "require_model", "require_torchscript"]

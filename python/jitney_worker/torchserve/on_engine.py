"""Runs the TorchScript model that TorchServe's `BaseHandler` loads on jitney's engine."""

import functools
from collections.abc import Callable
from typing import Any

import jitney
import torch
from torch.utils._pytree import tree_leaves

from jitney_worker import events


def load_on_engine(base_handler: Any, threads: int) -> None:
    load_original = base_handler._load_torchscript_model

    def load(handler: Any, path: str) -> Any:
        original = functools.cache(functools.partial(load_original, handler, path))
        if handler.device is not None and torch.device(handler.device).type != "cpu":
            return original()
        jitney.set_thread_budget(threads)
        try:
            model = jitney.load(path, allow_native_code=False)
            # The two copies of a state would drift apart.
            reason = "it has state" if model.stateful else None
        except jitney.Error as error:
            reason = str(error)
        if reason is None:
            return OnEngine(model, original)
        events.log("info", f"the model runs in torch, and not on the engine: {reason}")
        return original()

    base_handler._load_torchscript_model = load


class OnEngine:
    """Stands for a ``ScriptModule``. Calls of its methods go to the engine. Any other use could
    change the module, so from then on torch's own module does everything."""

    _model: jitney.Model | None
    _original: Callable[[], Any]

    def __init__(self, model: jitney.Model, original: Callable[[], Any]) -> None:
        vars(self).update(_model=model, _original=original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("forward", *args, **kwargs)

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        leaves = tree_leaves((args, kwargs)) if torch.is_grad_enabled() else ()
        needs_gradients = any(getattr(leaf, "requires_grad", False) for leaf in leaves)
        if self._model and not needs_gradients and not torch.is_autocast_enabled("cpu"):
            try:
                result = self._model.method(method)(*args, **kwargs)
            except jitney.InputError:
                pass  # A stored signature may be narrower than what the module takes.
            else:
                if not self._model.stateful:
                    return result
                self._leave("it has state")
        return getattr(self._original(), method)(*args, **kwargs)

    def _leave(self, reason: str) -> Any:
        if self._model:
            events.log("info", f"the model now runs in torch, and not on the engine: {reason}")
        vars(self)["_model"] = None
        return self._original()

    def eval(self) -> "OnEngine":
        if not self._model:
            self._original().eval()
        return self

    def cpu(self) -> "OnEngine":
        return self.to("cpu")

    def to(self, *args: Any, **kwargs: Any) -> "OnEngine":
        if not self._model or [*map(str, args), *map(str, kwargs.values())] != ["cpu"]:
            self._leave("the handler converts it").to(*args, **kwargs)
        return self

    def __getattr__(self, name: str) -> Any:
        if self._model and name in self._model.info.methods:
            return functools.partial(self._call, name)
        if not hasattr(self._original(), name):
            raise AttributeError(f"the model has no attribute '{name}'")
        return getattr(self._leave(f"the handler uses its attribute '{name}'"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._leave(f"the handler sets its attribute '{name}'"), name, value)

"""Finds the code in an archive, by TorchServe's rules."""

import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from jitney_worker.events import Refusal
from jitney_worker.torchserve.context import Context


def only_class_in(module: ModuleType) -> Any:
    classes = {
        c for _, c in inspect.getmembers(module, inspect.isclass) if c.__module__ == module.__name__
    }
    if len(classes) != 1:
        names = ", ".join(sorted(c.__name__ for c in classes)) or "none"
        raise Refusal(f"'{module.__name__}' must define exactly one class, and has: {names}")
    return classes.pop()


def load_handler(context: Context, threads: int) -> Callable[[Any, Context], Any]:
    file, _, function = context.manifest["model"]["handler"].partition(":")
    name = Path(file).name.removesuffix(".py")
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        if file.endswith(".py") or function:
            raise Refusal(f"the archive does not hold its handler, {Path(file).name}") from None
        module = importlib.import_module(f"ts.torch_handler.{name}")
    base = sys.modules.get("ts.torch_handler.base_handler")
    if base and "pt2" not in context.model_yaml_config:  # With that, torch.compile gets the module.
        from jitney_worker.torchserve.on_engine import load_on_engine

        load_on_engine(base.BaseHandler, threads)
    if function or hasattr(module, "handle"):
        handle = getattr(module, function or "handle")
        handle(None, context)
        return handle
    handler = only_class_in(module)()
    handler.initialize(context)
    return handler.handle

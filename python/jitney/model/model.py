"""A loaded model. The C++ runtime checks the inputs, keeps the state and makes the calls."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jitney._native import native
from jitney.common.files import StrPath
from jitney.errors import Error, InputError
from jitney.model.explanation import Explanation
from jitney.model.signature import Signature, ValueSpec


class NameMapping(NamedTuple):
    """The model's own input or output that a renamed one, as in a Triton config, stands for."""

    target: str
    #: The target's shape, if it differs. Each -1 takes the size of the next free dimension.
    shape: tuple[int, ...] | None = None


class Model:
    """One method of a loaded model, from :func:`load`. Safe to call from many threads.

    Other exported methods are attributes, and share this model's state.
    """

    _handle: native.Model

    def __init__(self, handle: native.Model) -> None:
        vars(self)["_handle"] = handle

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the method with its own arguments. NumPy arrays may stand for tensors."""
        return self._handle.call(args, kwargs)

    def infer(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Takes and returns values under the signature's flat names, as a server does."""
        return self._handle.infer(dict(inputs))

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Makes this call on a copy of the state, and returns each step's kernel, layout and time,
        and what stayed with torch and why."""
        return Explanation.of(self._handle.explain(args, kwargs), self.info)

    def explain_flat(self, inputs: Mapping[str, Any]) -> Explanation:
        """The same for the inputs of :meth:`infer`."""
        return Explanation.of(self._handle.explain_flat(dict(inputs)), self.info)

    def name_inputs(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Converts a call's arguments to the flat names that :meth:`infer` takes."""
        return self._handle.name_inputs(args, kwargs)

    @property
    def signature(self) -> Signature:
        return Signature(
            tuple(ValueSpec(**spec) for spec in self._handle.inputs()),
            tuple(ValueSpec(**spec) for spec in self._handle.outputs()),
        )

    @property
    def example(self) -> dict[str, Any]:
        """A copy of the stored inputs, for :meth:`infer`. Empty if there are none."""
        return self._handle.example()

    @property
    def info(self) -> native.ModelInfo:
        """``format``, ``methods``, ``operators``, ``optimizations``, ``state``, ``warnings`` and
        ``weight_bytes``."""
        return self._handle.info()

    @property
    def stateful(self) -> bool:
        """Whether a call may write to the model's attributes. Such calls run one at a time."""
        return bool(self.info.state)

    @property
    def method_name(self) -> str:
        return self._handle.name()

    def method(self, name: str) -> "Model":
        """Returns an exported method, even if this class uses its name, such as ``reset``."""
        return Model(self._handle.method(name))

    def with_signature(
        self, signature: Signature, example: Mapping[str, Any] | None = None
    ) -> "Model":
        """Returns the same method and state, checked against another signature."""
        return Model(self._handle.with_signature(signature, dict(example or {})))

    def with_name_mapping(
        self, signature: Signature, inputs: Sequence[NameMapping], outputs: Sequence[NameMapping]
    ) -> "Model":
        """Returns the same method and state, with the names and shapes of ``signature`` for
        :meth:`infer`. Give a mapping for each of its inputs and outputs."""
        return Model(self._handle.with_name_mapping(signature, inputs, outputs))

    @property
    def takes_text(self) -> bool:
        """Whether :func:`jitney.prepare` has put a tokenizer in front of the model."""
        return self._handle.takes_text()

    def without_tokenizer(self) -> "Model":
        """Returns the same model with the inputs behind its tokenizer: ``input_ids``,
        ``attention_mask`` and ``token_type_ids``."""
        return Model(self._handle.without_tokenizer())

    def stream(self) -> "Model":
        """Returns a model that shares the weights and has its own copy of the saved state."""
        return Model(self._handle.stream())

    def reset(self) -> None:
        """Restores the saved state."""
        self._handle.reset()

    def __getattr__(self, name: str) -> "Model":
        if name == "_handle" or name.startswith("__"):
            raise AttributeError(name)
        try:
            return self.method(name)
        except InputError as error:
            raise AttributeError(str(error)) from None

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(
            f"cannot set '{name}': a loaded model's attributes are compiled in. Change the file "
            f"instead: m = torch.jit.load(path); m.{name} = ...; m.save(path)"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        """Returns a model that shares the weights and has its own copy of the current state."""
        return Model(self._handle.clone())

    def __repr__(self) -> str:
        return f"<jitney.Model {self.method_name}{self.signature}>"


def require_torchscript(
    model: Model, path: StrPath, action: str, *, keeps_tokenizer: bool = False
) -> None:
    if model.takes_text and not keeps_tokenizer:
        raise Error(
            f"cannot {action} '{os.fspath(path)}', since the result would lose its tokenizer; "
            "pass the model that it was prepared from"
        )
    if Path(path).is_dir():
        raise Error(f"cannot {action} the folder '{os.fspath(path)}'; pass the original's file")
    if model.info.format != "torchscript":
        raise Error(
            f"cannot {action} '{os.fspath(path)}', whose format is {model.info.format}; "
            "pass the TorchScript file or the module that it was made from"
        )


def require_model(model: Any, subject: str) -> Model:
    if not isinstance(model, Model):
        raise Error(f"{subject} is a {type(model).__name__}; pass what jitney.load returns")
    return model

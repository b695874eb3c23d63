"""Writes a module as TorchScript, checked against the module itself."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from jitney._native import native
from jitney.common.files import StrPath, atomic_path
from jitney.common.modules import copy_module, quiet_torchscript
from jitney.common.nested import leaves, map_leaves
from jitney.errors import Error, ExportError, InputError, ModelWarning
from jitney.model.data_reads import first_data_read
from jitney.model.eager import Call, SavedPair, clone_call
from jitney.model.formats.archives import save_module
from jitney.model.formats.examples import example_to_store
from jitney.model.learning import learn_signature
from jitney.model.loading import load
from jitney.model.model import Model
from jitney.model.signature import Signature
from jitney.verify.dimensions import Mismatch
from jitney.verify.probes import Axis, Probes, Values

Dynamic = Mapping[str, Mapping[int, str] | Sequence[int]]


def save(
    module: torch.nn.Module,
    path: StrPath,
    example_inputs: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic: Dynamic | bool = True,
    store_example: bool | None = None,
    trust_trace: bool = False,
) -> Signature:
    """Scripts ``module``, or else traces it, and writes it in eval mode with its signature.

    The file is ordinary TorchScript. It is written only if it gives the module's own answers;
    otherwise this raises :class:`ExportError`. The module is left as it is.

    Args:
        example_inputs: A tuple of ``forward``'s arguments, or the only one. Without an example
            the module must be scriptable, and the file has no dtypes or shapes.
        example_kwargs: Arguments by name.
        dynamic: ``True`` frees each dimension that still gives the module's answer at other sizes.
            ``False`` fixes all. ``{"x": {0: "batch"}}`` or ``{"x": [0]}`` frees only those.
        store_example: The file keeps an example, for warm-up and the command line. By default that
            is generated data of the same dtypes and shapes. ``True`` keeps the real example, and
            ``False`` keeps none.
        trust_trace: Accepts a trace of a module whose Python code reads its inputs' values. The
            file then takes the example's path through that code, whatever it is given.

    Returns:
        The stored signature.
    """
    if not isinstance(module, torch.nn.Module):
        raise ExportError(f"cannot save a {type(module).__name__}; pass a torch.nn.Module")
    call = _copy_example(example_inputs, example_kwargs)
    with (
        quiet_torchscript(),
        torch.no_grad(),
        torch.random.fork_rng([]),
        atomic_path(path) as temporary,
    ):
        compiled, script_error = _compile(module, call)
        _write(compiled, temporary, {})
        saved = load(temporary, optimize=False)
        if call is None:
            return saved.signature

        pair = SavedPair(module, saved, call)
        try:
            _check(pair, traced=script_error is not None)
        except Mismatch as mismatch:
            raise ExportError(_explain(mismatch, script_error)) from None
        if script_error is not None and not trust_trace:
            _refuse_data_reads(module, call, saved.info.state, script_error)
        free = None if dynamic is True else free_axes(dynamic or {}, pair.example)
        signature = learn_signature(saved.signature, pair.run, pair.example, free)
        if free and pair.mismatch:
            warnings.warn(
                f"at other sizes of the dimensions in dynamic=, {pair.mismatch}",
                ModelWarning,
                stacklevel=2,
            )
        example = example_to_store(lambda x: saved.stream().infer(x), pair.example, store_example)
        _write(compiled, temporary, native.extra_files(saved.method_name, signature, example))
    return signature


def _copy_example(args: Any, kwargs: Mapping[str, Any] | None) -> Call | None:
    """Copies an example, so that every tensor is a separate object and every array is a tensor."""
    if args is None and kwargs is None:
        return None
    args = () if args is None else args if type(args) is tuple else (args,)

    def own(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return torch.from_numpy(value.copy())
        return value.detach().clone() if isinstance(value, torch.Tensor) else value

    return map_leaves(args, own), map_leaves(dict(kwargs or {}), own)


def flat_example(model: Model, args: Any, kwargs: Mapping[str, Any] | None = None) -> Values:
    """Converts example arguments to the signature's flat names. Empty if there are none."""
    call = _copy_example(args, kwargs)
    try:
        return {} if call is None else model.name_inputs(*call[0], **call[1])
    except InputError as error:
        raise ExportError(f"the example does not fit the model: {error}") from None


def _write(compiled: Any, path: Path, extra_files: Mapping[str, bytes]) -> None:
    try:
        save_module(compiled, path, extra_files)
    except RuntimeError as error:
        raise ExportError(f"TorchScript cannot write this module: {error}".strip()) from None


def _compile(module: torch.nn.Module, call: Call | None) -> tuple[Any, Exception | None]:
    """Returns the compiled module and, if it had to be traced, the error from scripting it."""
    try:
        scripted = torch.jit.script(copy_module(module).eval())
        scripted.save_to_buffer()  # A call into Python compiles, and fails only here.
        return scripted, None
    except Exception as error:
        script_error = error
    reason = f"the module cannot be scripted:\n{str(script_error).strip()}\n"
    if call is None:
        raise ExportError(f"{reason}Pass example_inputs, so that it can be traced instead.")
    if not all(isinstance(leaf, torch.Tensor) for leaf in leaves(call)):
        raise ExportError(
            f"{reason}Tracing would fix its arguments that are not tensors. Make it scriptable, "
            "or wrap it in a module that takes only tensors."
        )
    try:
        return _trace(copy_module(module).eval(), clone_call(call)), script_error
    except Exception as error:
        raise ExportError(f"{reason}Nor can it be traced:\n{str(error).strip()}") from error


def _trace(copy: torch.nn.Module, call: Call) -> Any:
    """The module and the call must both be copies, since tracing may write to them."""
    before = {name: buffer.clone() for name, buffer in copy.named_buffers()}
    args, kwargs = call
    if kwargs:
        kwargs = dict(inspect.signature(copy.forward).bind(*args, **kwargs).arguments)
    traced = torch.jit.trace(
        copy,
        None if kwargs else args,
        example_kwarg_inputs=kwargs or None,
        check_trace=False,
        strict=False,
    )
    for name, buffer in traced.named_buffers():  # Undo what the tracing run wrote to the state.
        buffer.copy_(before[name])
    return traced


def _check(pair: SavedPair, traced: bool) -> None:
    """Raises :class:`Mismatch` unless module and file agree at the example's sizes."""
    try:
        pair.run(pair.example, repeats=3)  # Repeated calls reveal lost state.
    except InputError as error:
        raise ExportError(f"the module fails on the example: {error}") from error
    for probe in Probes(pair.example).all({})[1:] if traced else ():
        try:
            pair.run(probe.calls[0])
        except InputError:
            continue
        except Mismatch as mismatch:
            raise Mismatch(f"on other values than the example's, {mismatch}") from None


def _refuse_data_reads(
    module: torch.nn.Module, call: Call, state: Sequence[str], script_error: Exception
) -> None:
    """Refuses a trace of code that reads tensor values. Probes cannot be relied on to reach the
    other side of a data-dependent branch, so the read itself is the error."""
    copy, own = copy_module(module).eval(), clone_call(call)
    written = [buffer for name, buffer in copy.named_buffers() if name in state]
    if read := first_data_read(lambda: _trace(copy, own), [*leaves(own), *written]):
        raise ExportError(
            f"the module reads tensor values into Python ({read}), and a trace would keep only "
            "what the example gave there. Pass trust_trace=True if that holds for every input, or "
            f"make the module scriptable:\n{str(script_error).strip()}"
        )


def _explain(mismatch: Mismatch, script_error: Exception | None) -> str:
    if script_error is None:
        return f"the scripted module does not match the original: {mismatch}"
    return (
        f"the traced module does not match the original: {mismatch}. A trace keeps only one path "
        "through Python's branches, and no state that is assigned. Make the module scriptable:\n"
        f"{str(script_error).strip()}"
    )


def free_axes(dynamic: Dynamic, example: Values) -> dict[Axis, str]:
    free = {}
    for name, axes in dynamic.items():
        if not isinstance(example.get(name), torch.Tensor):
            raise Error(f"dynamic= names '{name}'; the inputs are: {', '.join(example)}")
        rank = example[name].dim()
        for index in axes:
            if not -rank <= index < rank:
                raise Error(f"dynamic= names dimension {index} of '{name}', which has {rank}")
            default = f"{name}_dim{index % rank}"
            free[name, index % rank] = axes[index] if isinstance(axes, Mapping) else default
    return free

"""Runs ``torch.export`` programs. Loading such a file unpickles it."""

import inspect
import logging
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from jitney._native import native
from jitney.common.files import StrPath
from jitney.common.modules import quiet_torchscript
from jitney.common.nested import leaves
from jitney.errors import LoadError
from jitney.model.formats.archives import save_module
from jitney.model.formats.interface import Interface, StateSlot, tuple_entry
from jitney.model.fx.effects import trains, written_placeholders
from jitney.model.fx.exported import script_program
from jitney.model.fx.modules import MemoryFile
from jitney.model.fx.statements import Unscriptable
from jitney.model.signature import Signature, ValueSpec
from jitney.verify.comparison import difference
from jitney.verify.probes import random_tensor

_NUMBERS = {int: "int64", float: "float64", bool: "bool"}
_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class _Leaf:
    """A placeholder for one value of a pytree, identified by its flat index."""

    def __init__(self, index: int) -> None:
        self.index = index


class ExportedProgram:
    def __init__(self, source: StrPath | torch.export.ExportedProgram, device: str) -> None:
        is_open = isinstance(source, torch.export.ExportedProgram)
        program: Any = source if is_open else _read(Path(source))  # type: ignore[arg-type]
        if device != "cpu" or any(not tensor.is_cpu for tensor in program.state_dict.values()):
            program = move_to_device_pass(program, device)
        self._program, self._device = program, device
        self._module = program.module()
        self._in_spec = program.call_spec.in_spec
        self._lock = threading.Lock()
        self.optimizations: list[str] = []

        placeholders = program.graph.find_nodes(op="placeholder")
        written = written_placeholders(program.graph)
        signature = program.graph_signature
        user, self._state = [], {}
        for node, spec in zip(placeholders, signature.input_specs, strict=True):
            if spec.kind.name == "USER_INPUT":
                user.append(node)
            elif node in written or spec.target in signature.buffers_to_mutate.values():
                owner, _, name = (spec.target or "").rpartition(".")
                self._state[spec.target] = getattr(self._module.get_submodule(owner), name)
        self._copy_inputs = bool(written.intersection(user) or signature.user_inputs_to_mutate)

        self.inputs: list[ValueSpec] = []
        self.outputs: list[ValueSpec] = []
        self._dimensions: dict[str, str] = {}
        self._interface = Interface("forward")
        self._leaves = [node.meta.get("val") for node in user]
        self._input_leaves: list[int] = []
        self._output_leaves: list[int] = []
        self._describe_arguments(program)
        results = [
            node.meta.get("val") if isinstance(node, torch.fx.Node) else node
            for node, spec in zip(
                program.graph.output_node().args[0], signature.output_specs, strict=True
            )
            if spec.kind.name == "USER_OUTPUT"
        ]
        tree = _tree(program.call_spec.out_spec)
        self._interface.result = self._describe_result(tree, None, results)

        self._declared = Signature(tuple(self.inputs), tuple(self.outputs))
        given = pytree.tree_leaves(program.example_inputs or ())
        self._example = {
            s.name: given[i] for s, i in zip(self.inputs, self._input_leaves, strict=True) if given
        }
        for name, tensor in self._state.items():
            port = ValueSpec(f"state.{name}")
            self.inputs.append(port)
            self.outputs.append(port)
            self._interface.state.append(StateSlot(name, port.name, port.name, tensor))
        self.metadata = self._interface.metadata(
            self._declared, self._example | self._interface.fixed
        )
        calls = [node for node in program.graph.nodes if hasattr(node.target, "_schema")]
        self.operators = sorted({node.target._schema.name for node in calls})
        data_dependent = (
            "cond",
            "while_loop",
            "item",
            "_local_scalar_dense",
            "nonzero",
            "masked_select",
        )
        names = (
            getattr(node.target, "__name__", "").partition(".")[0] for node in program.graph.nodes
        )
        self.data_branch = next((name for name in names if name in data_dependent), "")
        self.warnings = sorted(
            {
                f"{node.target._schema.name} is fixed in training mode in the graph; call eval() "
                "before torch.export, and save the model again"
                for node in calls
                if trains(node)
            }
        )
        weights = [*program.state_dict.values(), *program.constants.values()]
        self.weight_bytes = sum(x.nbytes for x in weights if isinstance(x, torch.Tensor))
        self._weights = {
            x.untyped_storage().data_ptr() for x in weights if isinstance(x, torch.Tensor)
        }

    def as_torchscript(self) -> Path | None:
        """The file that the runtime loads in this program's place, if one can be made."""
        self._file = MemoryFile()
        try:
            if self._device != "cpu":
                return None
            self.write_torchscript(self._file.path)
        except Unscriptable as error:
            self.optimizations.append(f"none: torch runs this program, since {error}")
            return None
        return self._file.path

    def write_torchscript(self, path: Path) -> None:
        """Raises :class:`Unscriptable` unless the file gives this program's answers."""
        with quiet_torchscript(), torch.no_grad(), torch.random.fork_rng([]):
            scripted = script_program(self._program, self._module, self._interface)
            example = self._example | self._interface.fixed if self._example else {}
            save_module(scripted, path, native.extra_files("forward", self._declared, example))
            # The two modules share their state.
            saved = [tensor.clone() for tensor in self._state.values()]
            try:
                expected = self._first_answers(self._module, saved)
            except Exception:
                raise Unscriptable("it stores no example that it can be checked on") from None
            try:
                with torch.jit.optimized_execution(False):
                    problem = difference(self._first_answers(scripted, saved), expected)
            except RuntimeError as error:
                problem = str(error).strip().splitlines()[-1]
        if problem:
            raise Unscriptable(f"as TorchScript it gives another answer ({problem})")

    def _first_answers(self, module: Any, saved: list[torch.Tensor]) -> list[Any]:
        given = list(self._leaves)
        for index, spec in zip(self._input_leaves, self.inputs, strict=False):
            given[index] = self._example.get(spec.name, self._leaves[index])
        torch.default_generator.manual_seed(0)
        try:
            args, kwargs = pytree.tree_unflatten(list(map(_concrete, given)), self._in_spec)
            result = [*leaves(module(*args, **kwargs)), *self._state.values()]
            return [x.clone() if torch.is_tensor(x) else x for x in result]
        finally:
            for tensor, value in zip(self._state.values(), saved, strict=True):
                tensor.copy_(value)

    def run(self, values: list[Any]) -> list[Any]:
        given = list(self._leaves)
        for index, spec, value in zip(self._input_leaves, self.inputs, values, strict=False):
            tensor = spec.type == "Tensor"
            given[index] = (
                value.to(self._device, copy=self._copy_inputs) if tensor else value.item()
            )
        args, kwargs = pytree.tree_unflatten(given, self._in_spec)
        with torch.no_grad():
            if not self._state:
                return self._flatten(self._module(*args, **kwargs))
            with self._lock:  # The module holds one copy of the state, so calls swap theirs in.
                for tensor, value in zip(
                    self._state.values(), values[len(self._input_leaves) :], strict=True
                ):
                    tensor.copy_(value)
                outputs = self._flatten(self._module(*args, **kwargs))
                return outputs + [tensor.clone() for tensor in self._state.values()]

    def _flatten(self, result: Any) -> list[Any]:
        flat = pytree.tree_leaves(result)
        tensors = (_as_tensor(flat[index]) for index in self._output_leaves)
        return [
            x.clone() if x.untyped_storage().data_ptr() in self._weights else x for x in tensors
        ]

    def _describe_arguments(self, program: torch.export.ExportedProgram) -> None:
        args, kwargs = _tree(self._in_spec)
        names = list(inspect.signature(self._module.forward).parameters)
        for name, tree in [*zip(names, args, strict=False), *kwargs.items()]:
            argument = {"name": name, "type": self._describe_input(tree, name)}
            if isinstance(tree, _Leaf) and tree.index not in self._input_leaves:
                argument["default"] = self._leaves[tree.index]
            self._interface.arguments.append(argument)

    def _describe_input(self, tree: Any, name: str) -> Any:
        """Adds the flat inputs of one argument, and returns its type for the metadata."""
        if not isinstance(tree, _Leaf):
            members = [
                self._describe_input(item, native.member_name(name, key, True))
                for key, item in _items(tree)
            ]
            if isinstance(tree, tuple):
                return tuple_entry(tree, members)
            if not members or any(member != members[0] for member in members):
                raise LoadError(f"its input '{name}' mixes kinds of value; make it a tuple")
            if isinstance(tree, list):
                return {"list": members[0]}
            return {"dict": [type(next(iter(tree))).__name__, members[0]]}
        value = self._leaves[tree.index]
        if isinstance(value, (torch.Tensor, *_SYMBOLIC)):
            self.inputs.append(self._spec(name, value))
            self._interface.inputs[name] = name
            self._input_leaves.append(tree.index)
            return self.inputs[-1].type
        if value is None:
            return "None"
        self._interface.fixed[name] = value
        return type(value).__name__

    def _describe_result(self, tree: Any, name: str | None, results: list[Any]) -> Any:
        """Adds the flat outputs of a result, and returns its structure for the metadata."""
        if isinstance(tree, _Leaf):
            value = results[tree.index]
            if value is None or isinstance(value, str):
                return value
            self.outputs.append(self._spec(native.flat_name(name), value))
            self._output_leaves.append(tree.index)
            return {"output": self.outputs[-1].name, "type": self.outputs[-1].type}
        named = isinstance(tree, Mapping) or hasattr(tree, "_fields")
        members = {
            key: self._describe_result(item, native.member_name(name, key, named), results)
            for key, item in _items(tree)
        }
        if isinstance(tree, Mapping):
            return {"dict": list(members.items())}
        values = list(members.values())
        return {"list": values} if isinstance(tree, list) else tuple_entry(tree, values)

    def _spec(self, name: str, value: Any) -> ValueSpec:
        if not isinstance(value, torch.Tensor):
            kind = _SYMBOLIC.get(type(value), type(value))
            return ValueSpec(name, kind.__name__, _NUMBERS[kind], ())
        shape: list[int | str] = []
        for axis, size in enumerate(value.shape):
            leading = axis == 0 and not self._dimensions
            usual = "batch" if leading else f"{name}_dim{axis}"
            fixed = str(size).isdecimal()
            shape.append(int(size) if fixed else self._dimensions.setdefault(str(size), usual))
        return ValueSpec(name, "Tensor", str(value.dtype).removeprefix("torch."), tuple(shape))


def _read(path: Path) -> torch.export.ExportedProgram:
    # torch logs the real cause of a failure, with its traceback, and raises a vague error.
    causes: list[BaseException | None] = []
    logger = logging.getLogger("torch.export")

    def keep(record: logging.LogRecord) -> bool:
        causes.append(record.exc_info[1] if record.exc_info else None)
        return False

    logger.addFilter(keep)
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            return torch.export.load(file)
    except Exception as error:
        cause: BaseException = next(filter(None, causes), error)
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise LoadError(
            f"torch {torch.__version__} cannot read it ({str(cause).splitlines()[0][:300]}); pass "
            "any custom operators with --op-library, or export it again with this torch"
        ) from None
    finally:
        logger.removeFilter(keep)


def _tree(spec: Any) -> Any:
    return pytree.tree_unflatten(map(_Leaf, range(spec.num_leaves)), spec)


def _items(tree: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(tree, Mapping):
        return iter(tree.items())
    if not isinstance(tree, list | tuple):
        raise LoadError(f"it takes or returns a {type(tree).__name__}; use tuples, lists or dicts")
    return zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)


def _concrete(value: Any) -> Any:
    """A copy of an input, or generated data for one that is only described."""
    if isinstance(value, FakeTensor):
        return random_tensor(value.dtype, list(map(_concrete, value.shape)))
    if isinstance(value, torch.SymInt):
        return value.node.hint or 2
    return value.clone() if torch.is_tensor(value) else value


def _as_tensor(value: Any) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)

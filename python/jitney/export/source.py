"""The method that is being exported: its graph, its arguments, and dry runs of it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from jitney._native import native
from jitney.common.nested import leaves
from jitney.errors import Error, ExportError, InputError
from jitney.export.graph.corrections import CorrectingBuilder
from jitney.export.graph.opsets import WRITTEN_FOR
from jitney.export.script import paths
from jitney.export.script.context import Adjustments
from jitney.export.script.heap import Attribute, Dict, List
from jitney.export.script.interpreter import Interpreter
from jitney.export.script.paths import Path as Run
from jitney.model import Model
from jitney.model.formats.interface import literal
from jitney.torchscript import syntax
from jitney.torchscript.methods import read_methods
from jitney.verify.probes import Values

_INTEGER_ARITHMETIC = {"aten::add", "aten::sub", "aten::floordiv", "aten::__range_length"}
_LAYOUT_READERS = {"is_contiguous", "stride", "storage_offset", "as_strided"}
# Strides decide whether a write to the result of one of these reaches its argument.
_VIEWS_OR_COPIES = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}
_SAMPLE_RUN = (0,)


class Source:
    def __init__(self, path: Path, model: Model) -> None:
        self._model, self.name = model, model.method_name
        try:
            self.module, (method,) = read_methods(path, model, [self.name])
        except Error as error:
            raise ExportError(f"cannot export: {error}") from None
        self.block = syntax.parse(method.graph)
        self.parameters = method.schema.arguments
        self.result_type = next(method.graph.outputs()).type()
        #: The attributes that a call may write to.
        self.state = model.info.state
        #: Whether the length of some loop may depend on values, and not only on sizes.
        self.has_loops = any(
            node.kind == "prim::Loop" and not _follows_sizes(node.raw.inputsAt(0))
            for node in self.block.walk()
        )
        kinds = {node.kind.removeprefix("aten::") for node in self.block.walk()}
        writes = any(kind.endswith("_") and not kind.endswith("__") for kind in kinds)
        #: Whether an answer may depend on strides, which ONNX does not have.
        self.sees_layout = bool(kinds & _LAYOUT_READERS or (writes and kinds & _VIEWS_OR_COPIES))

    def complete_example(self, given: Values) -> tuple[Values, set[str]]:
        """As :meth:`complete`. Raises :class:`ExportError` unless the model takes these inputs."""
        needed = [spec.name for spec in self._model.signature.inputs if not spec.optional]
        if needed and not given:
            raise ExportError(
                f"the file stores no example, so the export needs one for: {', '.join(needed)}. "
                "Pass example_inputs, or --input on the command line"
            )
        for parameter in self.parameters:
            if not native.has_flat_form(parameter.type) and not parameter.has_default_value():
                raise ExportError(
                    f"the input '{parameter.name}' is a {parameter.type.annotation_str}, which "
                    "only torch can take; use tensors, numbers, or tuples, lists and dicts of them"
                )
        try:
            self._model.stream().infer(given)
        except InputError as error:
            raise ExportError(f"the model fails on the example: {error}") from None
        return self.complete(given)

    def complete(self, given: Values) -> tuple[Values, set[str]]:
        """Returns the inputs in order, under their full flat names and with defaults filled in, and
        the names of those that equal their default."""
        present = {name: value for name, value in given.items() if value is not None}
        flat, defaults = native.complete_inputs(self._model._handle, present)
        values = {name: x.detach().cpu() if torch.is_tensor(x) else x for name, x in flat.items()}
        return values, {n for n, x in defaults.items() if n in values and _equal(values[n], x)}

    def arguments(self, vm: Interpreter, flat: Values) -> list[Any]:
        """Assembles ``self`` and the method's arguments from heap values under flat names."""
        return [
            vm.loader.to_heap(self.module._c),
            *(
                _with_values(native.nest_names(p.type, p.name, list(flat)), flat)
                if native.has_flat_form(p.type)
                else vm.loader.to_heap(p.default_value)
                for p in self.parameters
            ),
        ]

    def describe_arguments(self) -> Iterator[dict[str, Any]]:
        """Describes the arguments for the file's metadata. A default that JSON cannot hold is None
        here, and stays in the graph."""
        for parameter in self.parameters:
            kind = _type_json(parameter.type) if native.has_flat_form(parameter.type) else "None"
            entry = {"name": parameter.name, "type": kind}
            if parameter.has_default_value():
                default = parameter.default_value
                plain = kind != "None" and not any(map(torch.is_tensor, leaves(default)))
                entry["default"] = literal(default) if plain else None
                entry["type"] = kind if plain or kind == "None" else {"optional": kind}
            yield entry

    def attribute(self, vm: Interpreter, path: str) -> Attribute:
        cell = Attribute(vm.loader.to_heap(self.module._c))
        for name in filter(None, path.split(".")):
            cell = vm.loader.attribute(cell.content, name)
        return cell

    def interpreter(self) -> Interpreter:
        return Interpreter(CorrectingBuilder(WRITTEN_FOR), Adjustments())

    def dry_run(self, vm: Interpreter, calls: Sequence[Values]) -> Run:
        """Interprets the calls one after another, then restores the heap. The path has each call's
        result."""

        def run() -> list[Any]:
            vm.g.dry_run = _SAMPLE_RUN
            results = []
            for inputs in calls:
                flat = {name: vm.loader.to_heap(value) for name, value in inputs.items()}
                results += vm.run_block(self.block, self.arguments(vm, flat))
                results[-1] = vm.calls.concrete(results[-1])
            return results

        return paths.explore(vm, vm.g.scope.child(), [_SAMPLE_RUN], run)


def _follows_sizes(count: Any) -> bool:
    """Whether an integer comes from sizes and small constants alone. A ``while`` loop's count is a
    huge constant."""
    node = count.node()
    if node.kind() == "prim::Constant":
        return isinstance(count.toIValue(), int) and abs(count.toIValue()) < 2**31
    if node.kind() in _INTEGER_ARITHMETIC:
        return all(map(_follows_sizes, node.inputs()))
    return node.kind() in ("aten::len", "aten::size", "aten::dim")


def _equal(a: Any, b: Any) -> bool:
    if torch.is_tensor(a) or torch.is_tensor(b):
        return torch.equal(torch.as_tensor(a), torch.as_tensor(b))
    return bool(a == b)


def _with_values(names: Any, flat: Values) -> Any:
    """Builds the heap's containers from nested flat names, with each name's value in its place."""
    if isinstance(names, dict):
        return Dict({key: _with_values(member, flat) for key, member in names.items()})
    if isinstance(names, list | tuple):
        members = tuple(_with_values(member, flat) for member in names)
        return List(members) if isinstance(names, list) else members
    return None if names is None else flat[names]


def tuple_json(kind: Any, members: list[Any]) -> dict[str, Any]:
    fields = native.field_names(kind)
    return {"tuple": members} | ({"name": kind.annotation_str, "fields": fields} if fields else {})


def _type_json(kind: Any) -> Any:
    members = [_type_json(member) for member in kind.containedTypes()]
    if kind.kind() == "TupleType":
        return tuple_json(kind, members)
    if members:
        key = kind.kind().removesuffix("Type").lower()
        return {key: members if key == "dict" else members[0]}
    return {"NoneType": "None", "number": "float"}.get(kind.annotation_str, kind.annotation_str)

"""The method that is being exported: its graph, its arguments, and dry runs of it."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from jitney.errors import Error, ExportError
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

_SCALARS = {"IntType": int, "FloatType": float, "BoolType": bool, "StringType": str}
_INTEGER_ARITHMETIC = {"aten::add", "aten::sub", "aten::floordiv", "aten::__range_length"}
_LAYOUT_READERS = {"is_contiguous", "stride", "storage_offset", "as_strided"}
# Strides decide whether a write to the result of one of these reaches its argument.
_VIEWS_OR_COPIES = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}
_SAMPLE_RUN = (0,)


class Source:
    def __init__(self, path: Path, model: Model) -> None:
        self.name = model.method_name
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

    def check_types(self) -> None:
        for parameter in self.parameters:
            if not _flattens(parameter.type) and not parameter.has_default_value():
                raise ExportError(
                    f"the input '{parameter.name}' is a {parameter.type.annotation_str}, which "
                    "ONNX cannot take; use tensors, numbers, or tuples, lists and dicts of them"
                )

    def complete(self, given: Values) -> tuple[Values, set[str]]:
        """Returns the inputs in order, under their full flat names and with defaults filled in, and
        the names of those that equal their default."""
        sole = self.parameters[0] if len(self.parameters) == 1 else None
        if sole is not None and sole.type.kind() == "DictType":
            prefix = f"{sole.name}."
            given = {prefix + name.removeprefix(prefix): value for name, value in given.items()}
        values: Values = {}
        defaulted = set()
        for parameter in self.parameters:
            own = {n: v for n, v in given.items() if _belongs(n, parameter.name) and v is not None}
            if parameter.has_default_value() and _flattens(parameter.type):
                default = dict(_flatten(parameter.default_value, parameter.name))
                own = own or default
                defaulted |= {n for n, v in default.items() if n in own and _equal(own[n], v)}

            def take(name: str, kind: Any, own: Values = own) -> None:
                values[name] = _typed(own[name], kind)

            if _flattens(parameter.type):
                _assemble(parameter.type, parameter.name, list(own), take)
        return values, defaulted

    def arguments(self, vm: Interpreter, flat: Values) -> list[Any]:
        """Assembles ``self`` and the method's arguments from heap values under flat names."""
        return [
            vm.loader.to_heap(self.module._c),
            *(
                _assemble(p.type, p.name, list(flat), lambda name, _: flat[name])
                if _flattens(p.type)
                else vm.loader.to_heap(p.default_value)
                for p in self.parameters
            ),
        ]

    def describe_arguments(self) -> Iterator[dict[str, Any]]:
        """Describes the arguments for the file's metadata. A default that JSON cannot hold is None
        here, and stays in the graph."""
        for parameter in self.parameters:
            kind = _type_json(parameter.type) if _flattens(parameter.type) else "None"
            entry = {"name": parameter.name, "type": kind}
            if parameter.has_default_value():
                default = parameter.default_value
                plain = kind != "None" and not any(
                    torch.is_tensor(v) for _, v in _flatten(default, "")
                )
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


def _belongs(name: str, container: str) -> bool:
    return name == container or name.startswith(f"{container}.")


def _equal(a: Any, b: Any) -> bool:
    if torch.is_tensor(a) or torch.is_tensor(b):
        return torch.equal(torch.as_tensor(a), torch.as_tensor(b))
    return bool(a == b)


def is_flat(kind: Any) -> bool:
    element = kind.getElementType() if kind.kind() == "ListType" else kind
    return kind.kind() == "TensorType" or element.kind() in (*_SCALARS, "NumberType")


def _flattens(kind: Any) -> bool:
    if is_flat(kind) or kind.kind() == "NoneType":
        return True
    if kind.kind() == "DictType" and kind.getKeyType().kind() not in ("StringType", "IntType"):
        return False
    nested = kind.kind() in ("OptionalType", "ListType", "TupleType", "DictType")
    return nested and all(map(_flattens, kind.containedTypes()))


def field_names(kind: Any) -> list[str]:
    """The fields of a named tuple type, or an empty list for any other type."""
    match = re.fullmatch(r"NamedTuple\((.*)\)", kind.str())
    return re.findall(r"(?:^|, )(\w+) : ", _outermost(match[1])) if match else []


def _outermost(text: str) -> str:
    """Removes everything in parentheses."""
    while (shorter := re.sub(r"\([^()]*\)", "", text)) != text:
        text = shorter
    return text


def _flatten(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple):
        for key, member in zip(getattr(value, "_fields", range(len(value))), value, strict=True):
            yield from _flatten(member, f"{name}.{key}")
    elif value is not None:
        yield name, value


def _typed(value: Any, kind: Any) -> Any:
    """Converts an input to its declared type. A number may come as a tensor, and a string as a list
    of one."""
    if kind.kind() == "TensorType":
        return torch.as_tensor(value).detach().cpu()
    value = value.tolist() if hasattr(value, "tolist") else value
    if kind.kind() == "ListType":
        return [_typed(member, kind.getElementType()) for member in value]
    value = value[0] if isinstance(value, list) else value
    return _SCALARS.get(kind.kind(), float)(value) if kind.kind() != "NumberType" else value


def _assemble(kind: Any, name: str, names: list[str], take: Callable[[str, Any], Any]) -> Any:
    names = [other for other in names if _belongs(other, name)]
    if kind.kind() == "NoneType" or (kind.kind() == "OptionalType" and not names):
        return None
    if kind.kind() == "OptionalType":
        return _assemble(kind.getElementType(), name, names, take)
    if is_flat(kind):
        return take(name, kind)
    if kind.kind() == "TupleType":
        members = kind.elements()
        keys = field_names(kind) or range(len(members))
        return tuple(
            _assemble(m, f"{name}.{k}", names, take) for k, m in zip(keys, members, strict=True)
        )
    member = kind.containedTypes()[-1]
    rests = [other.removeprefix(f"{name}.") for other in names]
    keys = list(dict.fromkeys(rest if is_flat(member) else rest.split(".")[0] for rest in rests))
    if kind.kind() == "ListType":
        return List(tuple(_assemble(member, f"{name}.{i}", names, take) for i in range(len(keys))))
    key_type = _SCALARS[kind.getKeyType().kind()]
    return Dict({key_type(key): _assemble(member, f"{name}.{key}", names, take) for key in keys})


def tuple_json(kind: Any, members: list[Any]) -> dict[str, Any]:
    fields = field_names(kind)
    return {"tuple": members} | ({"name": kind.annotation_str, "fields": fields} if fields else {})


def _type_json(kind: Any) -> Any:
    members = [_type_json(member) for member in kind.containedTypes()]
    if kind.kind() == "TupleType":
        return tuple_json(kind, members)
    if members:
        key = kind.kind().removesuffix("Type").lower()
        return {key: members if key == "dict" else members[0]}
    return {"NoneType": "None", "number": "float"}.get(kind.annotation_str, kind.annotation_str)

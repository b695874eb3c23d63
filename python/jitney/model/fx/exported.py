"""Writes a ``torch.export`` program as TorchScript with the same arguments, result and limits."""

import inspect
import itertools
import re
import typing
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import _unlift
from torch.utils import _pytree as pytree

from jitney._native import native
from jitney.model.formats.interface import Interface
from jitney.model.fx.modules import script_module
from jitney.model.fx.statements import Statements, Unscriptable, literal

_PLAIN = {
    "Tensor": torch.Tensor,
    "int": int,
    "float": float,
    "bool": bool,
    "str": str,
    "None": None,
}
# TorchScript keeps one class for each qualified name in the process.
_class_numbers = itertools.count()


def script_program(program: torch.export.ExportedProgram, module: Any, interface: Interface) -> Any:
    """``module`` is ``program.module()``. Raises :class:`Unscriptable`."""
    return _Method(program, module, interface).script()


class _Method:
    def __init__(self, program: torch.export.ExportedProgram, module: Any, interface: Interface):
        self._program, self._module, self._interface = program, module, interface
        self._body = Statements()
        self._classes: dict[str, type] = {}
        self._placeholders = module.graph.find_nodes(op="placeholder")
        count = len(self._placeholders)
        self._tree = pytree.tree_unflatten(range(count), program.call_spec.in_spec)
        #: Each placeholder's variable and flat name.
        self._inputs, self._names = [""] * count, [""] * count

    def script(self) -> Any:
        parameters = []
        trees = [*self._tree[0], *self._tree[1].values()]
        for argument, tree in zip(self._interface.arguments, trees, strict=True):
            name = argument["name"]
            default = f" = {literal(argument['default'])}" if "default" in argument else ""
            parameters.append(f"{name}: {self._annotation(argument['type'])}{default}")
            self._unpack(name, tree, name)
        for condition, shown in self._guards():
            self._body.require(condition, f"the program was exported for inputs with {shown}")
        results = self._body.run(self._module, self._inputs)
        tree = pytree.tree_unflatten(range(len(results)), self._program.call_spec.out_spec)
        self._body.add(f"return {self._pack(tree, results, self._interface.result)}")
        return script_module(parameters, self._body, self._classes)

    def _unpack(self, expression: str, tree: Any, name: str) -> None:
        if isinstance(tree, int):
            self._inputs[tree], self._names[tree] = self._body.assign(expression), name
            if name in self._interface.fixed:
                value = self._interface.fixed[name]
                self._body.require(
                    f"{expression} == {literal(value)}",
                    f"input '{name}' was fixed at {value} when the model was exported; export it "
                    "again with this value",
                )
            return
        if not isinstance(tree, tuple):
            message = f"input '{name}' had {len(tree)} members when the model was exported"
            self._body.require(f"len({expression}) == {len(tree)}", message)
        fields = getattr(tree, "_fields", None)
        for key, member in tree.items() if isinstance(tree, dict) else enumerate(tree):
            inner = native.member_name(name, fields[key] if fields else key, True)
            self._unpack(f"{expression}[{literal(key)}]", member, inner)

    def _guards(self) -> Iterator[tuple[str, str]]:
        """torch's own conditions on the sizes, in our variables and in the user's names."""
        signature = inspect.signature(self._module.forward)
        paths = _unlift._get_input_paths(self._tree, signature)
        free = [
            i
            for i, node in enumerate(self._placeholders)
            if isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt)
        ]
        guards = _unlift._get_input_guards_for_graph(
            [self._placeholders[i] for i in free],
            self._program.range_constraints,
            [paths[i] for i in free],
        )
        traced = _unlift._force_ep_signature_match(self._program._guards_code, paths)
        for guard in guards + _unlift._force_gm_signature_match(traced, signature):
            condition = shown = guard
            for path, variable, name in zip(paths, self._inputs, self._names, strict=True):
                source = "L" + pytree.keystr(path)
                condition, shown = condition.replace(source, variable), shown.replace(source, name)
            yield re.sub(r"\.size\(\)\[(\d+)\]", r".size(\1)", condition), shown

    def _pack(self, tree: Any, results: list[str], template: Any) -> str:
        if isinstance(tree, int):
            return results[tree]
        if isinstance(tree, dict):
            members = zip(tree.values(), template["dict"], strict=True)
            pairs = (f"{literal(k)}: {self._pack(x, results, t)}" for x, (k, t) in members)
            return f"{{{', '.join(pairs)}}}"
        inner = template.get("list", template.get("tuple"))
        items = "".join(f"{self._pack(x, results, t)}, " for x, t in zip(tree, inner, strict=True))
        if isinstance(tree, list):
            return f"[{items}]"
        return f"{self._annotation(_type_of(template)) if 'fields' in template else ''}({items})"

    def _annotation(self, kind: Any) -> str:
        """Names the type that the interface's JSON describes."""
        if isinstance(kind, str):
            return kind
        name = f"_Type{len(self._classes)}"
        self._classes[name] = _python_type(kind)
        return name


def _python_type(kind: Any) -> Any:
    if isinstance(kind, str):
        if kind not in _PLAIN:
            raise Unscriptable(f"it takes a {kind}")
        return _PLAIN[kind]
    if "list" in kind:
        return list[_python_type(kind["list"])]  # type: ignore[misc]
    if "dict" in kind:
        return dict[tuple(map(_python_type, kind["dict"]))]  # type: ignore[misc]
    members = tuple(map(_python_type, kind["tuple"]))
    if "fields" not in kind:
        return tuple[members]  # type: ignore[valid-type]
    named = typing.NamedTuple(kind["name"], list(zip(kind["fields"], members, strict=True)))  # type: ignore[misc]
    named.__module__ = f"exported{next(_class_numbers)}"
    return named


def _type_of(template: Any) -> Any:
    """The type of a part of the result."""
    if not isinstance(template, dict):
        return "None" if template is None else "str"
    if "output" in template:
        return template["type"]
    if "tuple" in template:
        return template | {"tuple": list(map(_type_of, template["tuple"]))}
    if "list" in template:
        return {"list": _type_of(template["list"][0]) if template["list"] else "Tensor"}
    key, first = template["dict"][0] if template["dict"] else ("", {"output": "", "type": "Tensor"})
    return {"dict": [type(key).__name__, _type_of(first)]}

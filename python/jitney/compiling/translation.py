"""Translates a TorchScript method into a program with flat inputs and outputs."""

import functools
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import torch

from jitney._native import native
from jitney.common.nested import leaves, map_leaves
from jitney.compiling.program import Body, Program, Statement, Unstorable, require_storable
from jitney.errors import ExportError
from jitney.model import Model
from jitney.model.formats.interface import literal, tuple_entry
from jitney.torchscript import syntax
from jitney.torchscript.methods import read_methods
from jitney.torchscript.nodes import constant, replace_with_constant, storage_of, walk
from jitney.torchscript.syntax import Variable
from jitney.verify.probes import Values

# Answering these beforehand removes the branches that only torch would take.
_ALWAYS_FALSE = {
    *("prim::is_cuda", "prim::is_nested", "prim::is_sparse", "prim::is_quantized"),
    *("prim::requires_grad", "aten::is_grad_enabled", "aten::is_autocast_enabled"),
    "aten::is_autocast_cpu_enabled",
}
_COMPARISONS = {f"aten::{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}


def as_port_tensor(value: Any) -> torch.Tensor:
    """The tensor that a flat input or output travels as."""
    if torch.is_tensor(value):
        return value
    first = value[0] if isinstance(value, list) else value
    return torch.tensor(value, dtype=_NUMBERS[type(first)])


class Translation:
    """Raises :class:`ExportError` with everything that the engine lacks.

    Args:
        example: Every input, under its flat name.
        fixed: The names of those that become constants.
    """

    def __init__(self, path: Path, model: Model, example: Values, fixed: set[str]) -> None:
        self.program = Program()
        #: The example's value for each input and output of the program, in order.
        self.inputs = {name: value for name, value in example.items() if name not in fixed}
        self.outputs: Values = {}
        #: The numbers that the model compares anything with.
        self.thresholds: set[float] = set()
        self._problems: dict[str, dict[str, None]] = {}
        self._known: dict[Variable, Any] = {}
        self._same: dict[Variable, Variable] = {}
        self._module, (method,) = read_methods(path, model, [model.method_name])
        self._read_state(model.info.state)

        arguments = self._freeze(method, example, fixed, model.info.state)
        block, body = syntax.parse(method.graph), self.program.body
        ports = {name: Variable() for name in self.inputs}
        body.inputs = list(ports.values())
        self._attributes = {block.inputs[0]: ""}
        for variable, names in zip(block.inputs[1:], arguments, strict=True):
            self._same[variable] = self._assemble(names, ports, example)
        self._translate(block, body)
        (result,) = self._operands(block.outputs, None)
        if not self._problems:
            answer = model.stream().infer(example)
            #: How the outputs make up the result, for :class:`Interface`.
            self.result = self._flatten(result, _result_of(model, method, example), None, answer)
        for name, value in (*self.inputs.items(), *self.outputs.items()):
            try:
                require_storable(as_port_tensor(value))
            except Unstorable as error:
                self._refuse(f"'{name}' is {error}", None)
        if self._problems:
            raise ExportError(self._explain())

    def _read_state(self, names: list[str]) -> None:
        values = {name: self._attribute(name) for name in names}
        tensors = (x for x in leaves(values) if torch.is_tensor(x) and x.numel())
        self._state_storages = Counter(map(storage_of, tensors))
        if max(self._state_storages.values(), default=0) > 1:
            self._refuse("two attributes that it writes to share memory; clone() one", None)
        for name, value in values.items():
            try:
                self.program.state[name] = self.program.encode(value)
            except Unstorable as error:
                self._refuse(f"its attribute '{name}' holds {error}", None)

    def _freeze(self, method: Any, example: Values, fixed: set[str], state: list[str]) -> list[Any]:
        """Returns each argument's flat names, nested as its value is."""
        graph, arguments = method.graph, list[Any]()
        for value, parameter in zip([*graph.inputs()][1:], method.schema.arguments, strict=True):
            if not native.has_flat_form(parameter.type):
                replace_with_constant(graph, value, parameter.default_value)
                arguments.append(None)
                continue
            names = native.nest_names(parameter.type, parameter.name, list(example))
            if names is None or (
                isinstance(names, str) and names in fixed and example[names] != []
            ):
                replace_with_constant(graph, value, names and example[names])
            arguments.append(names)
        for node in walk(graph):
            if node.kind() in _ALWAYS_FALSE:
                replace_with_constant(graph, node.output(), False)
        native.freeze(self._module._c, [method], state)
        while _decide_conditions(graph):
            native.freeze(self._module._c, [method], state)
        return arguments

    def _assemble(self, names: Any, ports: Mapping[str, Variable], example: Values) -> Variable:
        program = self.program
        if names is None:
            return program.constant(None)
        if isinstance(names, str):
            return ports[names] if names in ports else program.constant(example[names])
        if not isinstance(names, dict):
            members = [self._assemble(member, ports, example) for member in names]
            return program.body.call("prim::ListConstruct", *members)[0]
        pairs = [(program.constant(k), self._assemble(v, ports, example)) for k, v in names.items()]
        return program.body.call("prim::DictConstruct", *leaves(pairs))[0]

    def _translate(self, block: syntax.Block, body: Body) -> None:
        for node in block.nodes:
            if node.kind in ("prim::Constant", "prim::Uninitialized"):
                self._known[node.outputs[0]] = _constant_of(node)
            elif node.kind in ("prim::GetAttr", "prim::SetAttr"):
                self._access(node, body)
            else:
                body.statements.append(self._statement(node))

    def _statement(self, node: syntax.Node) -> Statement:
        statement = Statement(_name_of(node), self._operands(node.inputs, node), node.outputs)
        if node.source is not None:
            statement.details["source"] = f"{PurePath(node.source[0]).name}:{node.source[1]}"
        if node.kind in _COMPARISONS:
            compared: Any = (self._known.get(x) for x in node.inputs)
            self.thresholds.update(x for x in compared if type(x) in (int, float))
        if node.kind in ("prim::If", "prim::Loop"):
            for block in node.blocks:
                statement.blocks.append(body := Body(block.inputs))
                self._translate(block, body)
                body.outputs = self._operands(block.outputs, node)
        elif not native.engine_has_operator(statement.op):
            self._refuse(statement.op, node)
        return statement

    def _access(self, node: syntax.Node, body: Body) -> None:
        owner, state = self._attributes.get(node.inputs[0]), list(self.program.state)
        path = f"{owner}.{node.raw.s('name')}".removeprefix(".")
        if owner is not None and path in state:
            op = "jitney::get_state" if node.outputs else "jitney::set_state"
            operands = self._operands(node.inputs[1:], node)
            details = {"state": state.index(path)}
            body.statements.append(Statement(op, operands, node.outputs, details=details))
        elif owner is None or not node.outputs:
            self._refuse("an attribute of an object that is not a fixed submodule", node)
        elif isinstance(value := self._attribute(path), torch._C.ScriptModule):
            self._attributes[node.outputs[0]] = path
        elif any(torch.is_tensor(x) and self._state_storages[storage_of(x)] for x in leaves(value)):
            self._refuse(f"'{path}', which shares memory with the state; clone() it", node)
        else:
            self._known[node.outputs[0]] = value

    def _attribute(self, path: str) -> Any:
        return functools.reduce(lambda x, name: x.getattr(name), path.split("."), self._module._c)

    def _operands(self, variables: list[Variable], node: syntax.Node | None) -> list[Variable]:
        for variable in variables:
            try:
                if variable in self._attributes:
                    raise Unstorable("a module")
                if variable in self._known and variable not in self._same:
                    self._same[variable] = self.program.constant(self._known[variable])
            except Unstorable as error:
                self._refuse(f"{node.kind if node else 'a result'} of {error}", node)
        return [self._same.get(variable, variable) for variable in variables]

    def _flatten(self, variable: Variable, value: Any, name: str | None, answer: Values) -> Any:
        """Adds an output for each tensor and number in ``value``, which is what ``variable`` holds
        on the example. A call on which it has another structure is refused."""
        body, known, label = self.program.body, self.program.constant, native.flat_name(name)
        many = isinstance(value, list) and label in answer
        first = value[0] if many and value else value
        if torch.is_tensor(value) or type(first) in _NUMBERS:
            kind = "Tensor" if torch.is_tensor(value) else type(first).__name__
            body.outputs += (
                body.call("aten::tensor", variable, known(_code_of(first))) if many else [variable]
            )
            self.outputs[label] = value
            return {"output": label, "type": {"list": kind} if many else kind}
        if many or value is None or isinstance(value, str):
            test = "aten::__is__" if value is None else "aten::eq"
            self._require(body.call(test, variable, known(value))[0], f"'{label}' is {value!r}")
            return literal(value)
        if isinstance(value, dict):
            body.call("prim::ListUnpack", variable, results=2 * len(value))
            pairs = []
            for key, item in value.items():
                (member,) = body.call("aten::__getitem__.Dict_str", variable, known(key))
                inner = native.member_name(name, key, True)
                pairs.append([key, self._flatten(member, item, inner, answer)])
            return {"dict": pairs}
        if not isinstance(value, list | tuple):
            return self._refuse(f"a result that is a {type(value).__name__}", None)
        fields = getattr(value, "_fields", None)
        members = body.call("prim::ListUnpack", variable, results=len(value))
        items = [
            self._flatten(member, item, native.member_name(name, key, bool(fields)), answer)
            for member, item, key in zip(members, value, fields or range(len(value)), strict=True)
        ]
        return {"list": items} if isinstance(value, list) else tuple_entry(value, items)

    def _require(self, condition: Variable, what: str) -> None:
        message = self.program.constant(f"it was compiled for calls on which {what}")
        failure = Body(statements=[Statement("prim::RaiseException", [message], [])])
        self.program.body.statements.append(
            Statement("prim::If", [condition], [], [Body(), failure])
        )

    def _refuse(self, what: str, node: syntax.Node | None) -> None:
        places = self._problems.setdefault(what, {})
        if node is not None and node.source is not None:
            places["    at {}:{}  {}".format(*node.source).rstrip()] = None

    def _explain(self) -> str:
        lines = ["cannot compile the model, since only torch can run these:"]
        for what, places in sorted(self._problems.items()):
            lines += [f"  {what}", *list(places)[:3]]
        return "\n".join([*lines, "Rewrite them with other operators, or keep to jitney.load."])


def _decide_conditions(graph: Any) -> bool:
    """Folds conditions such as ``x.dim() == 4 and False``, which guard the unused modes of scripted
    functions. Returns whether there were any."""
    found = False
    for node in graph.findAllNodes("prim::If"):
        for output, *sides in zip(
            node.outputs(), *(b.outputs() for b in node.blocks()), strict=True
        ):
            first, second = map(constant, sides)
            if isinstance(first, bool) and first is second and output.uses():
                replace_with_constant(graph, output, first)
                found = True
    return found


def _result_of(model: Model, method: Any, example: Values) -> Any:
    names = {
        p.name: native.nest_names(p.type, p.name, list(example))
        for p in method.schema.arguments
        if native.has_flat_form(p.type)
    }
    return model.stream()(**map_leaves(names, example.get))


def _code_of(number: Any) -> int:
    """torch's code for the dtype that holds a number."""
    return {bool: 11, int: 4, float: 7}[type(number)]


def _constant_of(node: syntax.Node) -> Any:
    return node.raw.output().toIValue() if node.kind == "prim::Constant" else None


def _name_of(node: syntax.Node) -> str:
    """As in ``aten::add.Tensor``."""
    overload = re.match(r"\w+::\w+(\.\w+)\(", node.raw.schema())
    return node.kind + (overload[1] if overload and not node.kind.startswith("prim::") else "")

"""Writes an FX graph of ATen operators as TorchScript statements."""

import itertools
import math
import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten


class Unscriptable(Exception):
    """TorchScript cannot express something. The message completes "since"."""


_FORMATS: dict[Any, str] = {
    **{
        getattr(operator, name): f"({{}} {sign} {{}})"
        for name, sign in {
            **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"},
            **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
            **{"and_": "&", "or_": "|", "pow": "**"},
        }.items()
    },
    operator.neg: "(-{})",
    operator.getitem: "{}[{}]",
    math.floor: "math.floor({})",
    math.ceil: "math.ceil({})",
    math.trunc: "int({})",
    torch.sym_int: "int({})",
    torch.sym_float: "float({})",
    torch.sym_not: "(not {})",
    torch.sym_max: "max({}, {})",
    torch.sym_min: "min({}, {})",
    torch.sym_ite: "({1} if {0} else {2})",
    torch._sym_sqrt: "math.sqrt({})",  # type: ignore[attr-defined]
    aten.sym_size.int: "{}.size({})",
    aten.sym_numel.default: "{}.numel()",
    aten.sym_stride.int: "{}.stride({})",
    aten.sym_storage_offset.default: "{}.storage_offset()",
    aten.item.default: "{}.item()",
    aten._local_scalar_dense.default: "{}.item()",
    aten.detach_.default: "{}",
    aten.lift_fresh.default: "{}",
    aten.lift_fresh_copy.default: "{}.clone()",
    aten._unsafe_view.default: "{}.reshape({})",
    aten._adaptive_avg_pool2d.default: "torch.adaptive_avg_pool2d({}, {})",
    aten._softmax.default: "torch.softmax({}, {})",
    aten._log_softmax.default: "torch.log_softmax({}, {})",
}
# Decomposed programs have these in place of the layers that the engine knows. Each is replaced if
# only its first result is used.
_FIRST_RESULTS: dict[Any, str] = {
    aten._native_batch_norm_legit_no_training.default: (
        "torch.batch_norm({}, {}, {}, {}, {}, False, {}, {}, False)"
    ),
    aten.native_layer_norm.default: "torch.layer_norm({}, {}, {}, {}, {})",
    aten.native_group_norm.default: "torch.group_norm({0}, {6}, {1}, {2}, {7})",
    aten.max_pool2d_with_indices.default: "torch.max_pool2d({all})",
    aten.max_pool3d_with_indices.default: "torch.max_pool3d({all})",
}
# The signature fixes the dtypes, and each range also has an assertion.
_WITHOUT_EFFECT = {
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
    torch._C._set_grad_enabled,
}
_NUMBERS = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}


def literal(value: Any) -> str:
    if isinstance(value, str):
        escaped = (
            chr(c) if 32 <= c < 127 and c not in b'"\\' else f"\\{c:03o}" for c in value.encode()
        )
        return f'"{"".join(escaped)}"'
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, int) and value == -(2**63):
        return f"({value + 1} - 1)"
    if isinstance(value, torch.device):
        return f'torch.device("{value}")'
    if value is None or isinstance(
        value, int | float | torch.dtype | torch.layout | torch.memory_format
    ):
        return repr(value)
    raise Unscriptable(f"it passes a {type(value).__name__} to an operator")


class Statements:
    """The body of a method."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        #: The tensors that the method reads, by their paths in the module.
        self.weights: dict[str, torch.Tensor] = {}
        self._indent = 1
        self._counter = itertools.count()

    def add(self, line: str) -> None:
        self.lines.append("  " * self._indent + line)

    def require(self, condition: str, message: str) -> None:
        self.add(f"if not ({condition}):")
        self.add(f"  raise ValueError({literal(message)})")

    def assign(self, expression: str, comment: str = "") -> str:
        name = f"_v{next(self._counter)}"
        self.add(f"{name} = {expression}{comment}")
        return name

    def weight(self, path: str, tensor: torch.Tensor) -> str:
        self.weights[path] = tensor
        expression = "self"
        for name in path.split("."):
            expression = f"getattr({expression}, {literal(name)})"
        return self.assign(expression)

    def run(self, module: fx.GraphModule, inputs: Sequence[str]) -> list[str]:
        """Adds a graph's operations on these variables, and returns its flat results."""
        values: dict[fx.Node, Any] = dict(
            zip(module.graph.find_nodes(op="placeholder"), map(_Code, inputs), strict=True)
        )
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = self._attribute(module, node)
            elif node.op == "call_function" and node.target not in _WITHOUT_EFFECT:
                values[node] = self._call(node, *fx.map_arg((node.args, node.kwargs), values.get))
            elif node.op in ("call_method", "call_module") and node.target != "_guards_fn":
                raise Unscriptable(f"it calls {node.target}, which is not an operator")
        results = fx.map_arg(module.graph.output_node().args[0], lambda x: _Code(_text(values[x])))
        return list(map(_text, results if isinstance(results, list | tuple) else [results]))

    def _attribute(self, module: fx.GraphModule, node: fx.Node) -> Any:
        value = operator.attrgetter(str(node.target))(module)
        if isinstance(value, fx.GraphModule):
            return value
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            raise Unscriptable(f"its attribute '{node.target}' is a {type(value).__name__}")
        taken = self.weights.get(str(node.target), value) is not value
        return _Code(self.weight(f"{node.target}{f'_{len(self.weights)}' * taken}", value))

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        if target is operator.getitem and isinstance(args[0], list):
            return args[0][args[1]]
        if isinstance(target, torch._ops.HigherOrderOperator):
            return list(map(_Code, self._control_flow(target.name(), args)))
        if target is aten._assert_scalar.default:
            return self.require(_text(args[0]), args[1])
        texts, comment = list(map(_text, args)), _source_comment(node)
        if target in _FIRST_RESULTS and all(u.args[1:] == (0,) or not u.users for u in node.users):
            expression = _FIRST_RESULTS[target].format(*texts, all=", ".join(texts))
            return [_Code(self.assign(expression, comment)), None, None]
        if target in _FORMATS:
            expression = _FORMATS[target].format(*texts)
        elif target is torch.sym_sum:
            expression = " + ".join(map(_text, args[0]))
        elif isinstance(target, torch._ops.OpOverload):
            expression = _operator_call(node, args, kwargs)
        else:
            raise Unscriptable(f"it calls {getattr(target, '__name__', target)}")
        if getattr(target, "_schema", None) and not target._schema.returns:
            return self.add(expression + comment)
        kind = _NUMBERS.get(type(node.meta.get("val")))
        return _Code(self.assign(f"{kind}({expression})" if kind else expression, comment))

    def _control_flow(self, name: str, args: Any) -> list[str]:
        if name == "wrap_with_set_grad_enabled":
            return self.run(args[1], list(map(_text, args[2:])))
        if name == "wrap_with_autocast" and not args[2]:
            return self.run(args[4], list(map(_text, args[5:])))
        if name == "cond":
            results = [f"_v{next(self._counter)}" for _ in args[1].graph.output_node().args[0]]
            for head, side in ((f"if bool({_text(args[0])}):", args[1]), ("else:", args[2])):
                self.add(head)
                self._indent += 1
                self._assign_all(results, self.run(side, list(map(_text, args[3]))))
                self._indent -= 1
            return results
        if name == "while_loop":
            carried = [self.assign(_text(value)) for value in args[2]]
            operands = [*carried, *map(_text, args[3])]
            going = self.assign(f"bool({self.run(args[0], operands)[0]})")
            self.add(f"while {going}:")
            self._indent += 1
            self._assign_all(carried, self.run(args[1], operands))
            self.add(f"{going} = bool({self.run(args[0], operands)[0]})")
            self._indent -= 1
            return carried
        raise Unscriptable(f"it uses the higher-order operator {name}")

    def _assign_all(self, names: list[str], values: list[str]) -> None:
        self.add(f"{', '.join(names)} = {', '.join(values)}" if names else "pass")


class _Code(str):
    """An expression, as opposed to text that an operator is given."""


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    return value if isinstance(value, _Code) else literal(value)


def _operator_call(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    schema = node.target._schema  # type: ignore[union-attr]
    named = {argument.name: argument for argument in schema.arguments}
    given = dict(zip(named, args, strict=False)) | kwargs
    for name, value in list(given.items()):
        # A Scalar of TorchScript's is never a boolean, so the dtype must then be spelled out.
        if isinstance(value, bool) and str(named[name].type) in ("number", "Tensor"):
            given[name] = int(value)
            if "dtype" in named and named["dtype"].kwarg_only:
                given["dtype"] = node.meta["val"].dtype
    texts = [_text(value) for value in given.values()]
    texts[len(args) :] = map("{}={}".format, list(given)[len(args) :], texts[len(args) :])
    return f"torch.ops.{schema.name.replace('::', '.')}({', '.join(texts)})"


def _source_comment(node: fx.Node) -> str:
    """The innermost line of the user's own code, for :attr:`syntax.Node.source`."""
    frames = re.findall(r'File "([ -~]*?)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if "/torch/" not in frame[0]] or frames
    return "  # from {}:{}".format(*own[-1]) if own else ""

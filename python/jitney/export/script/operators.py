"""What the conversion needs to know about an operator, from its schema and its name."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from jitney.export.graph.value import Value
from jitney.export.lowerings import registry

# Operators whose results depend only on a tensor's metadata, such as its dtype and rank.
_METADATA_READERS = {
    *("aten::dim", "prim::dtype", "prim::layout", "aten::is_floating_point", "aten::is_complex"),
    *("prim::is_cuda", "prim::is_cpu", "prim::is_sparse", "prim::is_quantized", "prim::is_meta"),
    *("prim::is_mkldnn", "prim::is_mps", "prim::is_xpu", "prim::is_sparse_csr", "aten::is_signed"),
    *("aten::element_size", "aten::is_contiguous", "aten::result_type", "aten::get_device"),
}
_RETURNING_THEMSELVES = {
    *("aten::contiguous", "aten::to", "aten::type_as", "aten::dropout", "aten::feature_dropout"),
    *("aten::alpha_dropout", "aten::feature_alpha_dropout", "aten::resolve_conj", "aten::conj"),
    *("aten::resolve_neg", "aten::positive"),
}
# Operators whose results can be much larger than their inputs.
_INFLATING = {
    *("aten::zeros", "aten::ones", "aten::full", "aten::empty", "aten::expand", "aten::repeat"),
    *("aten::new_zeros", "aten::new_ones", "aten::new_full", "aten::new_empty", "aten::expand_as"),
    *("aten::to", "aten::type_as", "aten::tile"),
}
_ORDERING = {"aten::sort", "aten::argsort", "aten::topk", "aten::kthvalue", "aten::median"}
_SWITCHES = ("train", "training", "dropout_p", "p", "dropout")
_STATISTICS = ("running_mean", "running_var")


class OperatorInfo:
    def __init__(self, op: Any) -> None:
        self.op = op
        self.schema = schema = op._schema
        self.name: str = schema.name
        self.names = [argument.name for argument in schema.arguments]
        self.defaults = [argument.default_value for argument in schema.arguments]
        self.positional = sum(not argument.kwarg_only for argument in schema.arguments)
        self.writes = [
            index
            for index, argument in enumerate(schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
        self.reads_only_metadata = self.name in _METADATA_READERS
        self.may_return_itself = self.name in _RETURNING_THEMSELVES
        self.inflates = self.name in _INFLATING
        self.splits = self.name in ("aten::split", "aten::unbind", "aten::chunk")
        self.is_gated = self.name in ("aten::lstm", "aten::gru")
        self.reshapes = torch.Tag.inplace_view in op.tags
        self._seeded = torch.Tag.nondeterministic_seeded in op.tags

    @property
    def takes_sequences(self) -> bool:
        return self.pure_name in registry.TAKING_SEQUENCES

    @functools.cached_property
    def pure_name(self) -> str:
        """The name of the out-of-place variant: ``aten::add`` for ``aten::add_``."""
        if self.writes == [0] and self.name.startswith("aten::__i"):
            return self.name.replace("__i", "__")
        return self.name.removesuffix("_") if self.writes == [0] else self.name

    @functools.cached_property
    def pure(self) -> Any:
        """The out-of-place overload that takes the same arguments, or None if there is none."""
        if not self.writes:
            return self.op
        namespace, name = self.pure_name.split("::")
        packet = getattr(getattr(torch.ops, namespace), name, None)
        wanted = [str(a.type) for a in self.schema.arguments if not a.is_out]
        for overload in packet.overloads() if packet is not None else ():
            other = getattr(packet, overload)
            types = [str(argument.type) for argument in other._schema.arguments]
            if not other._schema.is_mutable and types[: len(wanted)] == wanted:
                return other
        return None

    def split(self, arguments: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Splits arguments into positional and keyword ones, and drops ``out``."""
        named = zip(self.schema.arguments, arguments, strict=False)
        keywords = {a.name: value for a, value in named if a.kwarg_only and not a.is_out}
        return list(arguments[: self.positional]), keywords

    def run(self, *arguments: Any) -> Any:
        if self.name in ("aten::tensor", "aten::as_tensor") and isinstance(arguments[0], list):
            # torch.ops cannot take a list whose element type the schema does not fix.
            dtype = (
                None if arguments[1] is None else torch.ops.aten.empty([], dtype=arguments[1]).dtype
            )
            return torch.tensor(arguments[0], dtype=dtype)
        # A norm in training mode writes to its statistics, though its schema does not say so.
        own = [
            value.clone() if name in _STATISTICS and value is not None else value
            for name, value in zip(self.names, arguments, strict=True)
        ]
        keywords = dict(zip(self.names[self.positional :], own[self.positional :], strict=True))
        result = self.op(*own[: self.positional], **keywords)
        return result.zero_() if "empty" in self.name and torch.is_tensor(result) else result

    def has_ties(self, arguments: Sequence[Any]) -> bool:
        """Whether the operator sorts equal values here, whose order torch does not specify."""
        named = dict(zip(self.names, arguments, strict=False))
        if self.name not in _ORDERING or named.get("stable") or "dim" not in named:
            return False
        ordered = arguments[0].sort(named["dim"])[0].movedim(named["dim"], 0)
        return ordered.dim() > 0 and bool((ordered[1:] == ordered[:-1]).any())

    def is_random(self, arguments: Sequence[Any]) -> bool:
        if not self._seeded:
            return False
        dropping = self.name not in ("aten::bernoulli", "aten::bernoulli_", "aten::geometric_")
        named = zip(self.names, arguments, strict=True)
        switches = [value for name, value in named if name in _SWITCHES and dropping]
        return all(isinstance(value, Value) or value for value in switches)


info_of = functools.cache(OperatorInfo)

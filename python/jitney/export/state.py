"""A model's state, as extra inputs and outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from jitney.errors import ExportError
from jitney.export.graph import sizes
from jitney.export.graph.value import Value, World
from jitney.export.script import forms, paths
from jitney.export.script.forms import Form, Leaf
from jitney.export.script.interpreter import Interpreter
from jitney.export.signals import Unmergeable
from jitney.export.source import Source
from jitney.model.formats.interface import StateSlot
from jitney.verify.probes import Values

#: The flag that tells the first call from the others, where an attribute begins as something
#: that its input cannot hold, such as None.
STARTED = "started"


class Unsettled(Exception):
    """The layout has changed, so the conversion must begin again."""


@dataclass
class Layout:
    """What is known so far of the attributes that change."""

    forms: dict[str, Form] = field(default_factory=dict)
    #: Those whose saved value does not fit their form.
    late: set[str] = field(default_factory=set)
    unchanged: set[str] = field(default_factory=set)


def _general(form: Form) -> Form:
    """Without what ties it to one conversion."""
    form = form.loosened().older_than(-1)
    return replace(form, items=tuple(map(_general, form.items)), sources=frozenset(), held=None)


class State:
    """Puts inputs in the place of the attributes. ``histories`` has each world's earlier calls."""

    def __init__(
        self,
        vm: Interpreter,
        source: Source,
        layout: Layout,
        histories: dict[World, Sequence[Values]],
    ) -> None:
        self._vm, self._g, self._layout = vm, vm.g, layout
        self._paths = [path for path in source.state if path not in layout.unchanged]
        self._cells = [source.attribute(vm, path) for path in self._paths]
        self._saved = [cell.content for cell in self._cells]
        self.slots: list[StateSlot] = []
        self._entering: list[list[Value]] = []
        self._started: Value | None = None
        if not self._cells:
            return
        initial = [forms.describe_content(vm.heap, cell) for cell in self._cells]
        seen = {
            world: paths.snapshot(vm, source.rehearse(vm, calls), self._cells)[len(calls) :]
            for world, calls in histories.items()
            if calls
        }
        for index, path in enumerate(self._paths):
            self._widen(path, [row[index] for row in seen.values()])
            try:
                layout.forms[path] = _general(
                    forms.join(layout.forms[path], initial[index].loosened())
                )
            except Unmergeable:
                layout.late.add(path)
        self._outlines = [layout.forms[path].outline() for path in self._paths]
        for index, path in enumerate(self._paths):
            first = None if path in layout.late else initial[index]
            self._declare(
                index, first, {w: seen[w][index] if w in seen else first for w in histories}
            )
        if layout.late:
            flag = self._input(STARTED, Leaf(Form("number"), False, False))
            self._started = flag.with_samples({world: world in seen for world in histories})

    def begin(self) -> None:
        """The first step of the method."""
        if self._started is not None and not self._g.decide(self._started):
            for path, cell, saved in zip(self._paths, self._cells, self._saved, strict=True):
                if path in self._layout.late:
                    self._vm.heap.put(cell, saved)

    def outputs(self) -> dict[str, Value]:
        """After the method. Raises :class:`Unsettled`."""
        g, layout, values = self._g, self._layout, []
        for index, (path, cell) in enumerate(zip(self._paths, self._cells, strict=True)):
            final = forms.describe_content(self._vm.heap, cell)
            self._widen(path, [final])
            leaves = list(forms.leaves(layout.forms[path], final))
            names = [getattr(leaf.held, "name", None) for leaf in leaves]
            if names == [value.name for value in self._entering[index]] and path not in layout.late:
                layout.unchanged.add(path)
            if path in layout.unchanged or layout.forms[path].outline() != self._outlines[index]:
                raise Unsettled
            for leaf in leaves:
                value = leaf.value(g)
                if value.sequence:
                    stacked = g.op("ConcatFromSequence", value, axis=0, new_axis=1)
                    value = replace(stacked, shape=sizes.settle((None, *value.dims)))
                values.append(value)
        values += [g.constant(True)] * (self._started is not None)
        for cells in self._vm.saved.storages.values():
            if len(cells) > 1 and any(cell in self._saved for cell in cells):
                raise ExportError(
                    "an attribute that the model writes to is a view of another, which ONNX "
                    "cannot keep; give it memory of its own with clone()"
                )
        return {slot.output: value for slot, value in zip(self.slots, values, strict=True)}

    def _widen(self, path: str, seen: list[Form]) -> None:
        known = self._layout.forms
        try:
            for form in seen:
                if form.kind == "stale":
                    self._vm.calls.keep_apart(form.held)
                known[path] = _general(
                    forms.join(known.get(path, form).loosened(), form.loosened())
                )
        except Unmergeable as error:
            raise ExportError(
                f"the attribute '{path}' changes from call to call in a way that ONNX cannot "
                f"carry: {error}"
            ) from None

    def _declare(self, index: int, first: Form | None, by_world: dict[World, Form | None]) -> None:
        g, path = self._g, self._paths[index]
        form = self._layout.forms[path]
        leaves = list(forms.leaves(form, first))
        sampled = {world: list(forms.leaves(form, seen)) for world, seen in by_world.items()}
        values = []
        for position, leaf in enumerate(leaves):
            value = self._input(path if len(leaves) == 1 else f"{path}.{position}", leaf)
            if leaf.listed and leaf.form.kind == "tensor":
                value = replace(g.op("SplitToSequence", value, keepdims=0), shape=leaf.form.shape)
            values.append(
                value.with_samples({w: row[position].sample(w) for w, row in sampled.items()})
            )
        self._entering.append(values)
        # Whatever else holds the saved tensor must see the input too.
        content, saved = forms.build(form, iter(values), None), self._saved[index]
        if first is not None and form.kind == "tensor":
            self._vm.heap.put(saved, content.content)
        else:
            self._vm.heap.put(self._cells[index], content)

    def _input(self, name: str, leaf: Leaf) -> Value:
        sample, form = leaf.sample(self._g.worlds[0]), leaf.form
        shape = (None, *(form.shape or ())) if leaf.listed else form.shape or ()
        if leaf.listed and form.kind == "tensor":
            empty = torch.zeros(
                [dim if isinstance(dim, int) else 0 for dim in shape], dtype=form.dtype
            )
            sample = torch.stack(sample) if sample else empty
        initial = torch.as_tensor(sample, dtype=form.dtype)
        self.slots.append(StateSlot(name, f"state.{name}", f"next_state.{name}", initial))
        self._g.main.inputs.append(self._g.variable(form.dtype, shape, name=f"state.{name}"))
        return self._g.main.inputs[-1]

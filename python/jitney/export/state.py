"""Exports a model's state as extra inputs and outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from jitney.errors import ExportError
from jitney.export.graph import sizes
from jitney.export.graph.value import SampleRun, Value
from jitney.export.script import joining, paths
from jitney.export.script.interpreter import Interpreter
from jitney.export.script.joining import AbstractValue, Leaf
from jitney.export.signals import Restart, Unmergeable
from jitney.export.source import Source
from jitney.model.formats.interface import StateSlot
from jitney.verify.probes import Values

#: The input that is false on the first call. It is needed if an attribute starts as something that
#: its own input cannot hold, such as None.
STARTED = "started"


class LayoutChanged(Exception):
    """The state's layout has changed, so the conversion must start again."""


@dataclass
class Layout:
    """The structure, dtypes and shapes of the attributes that calls change, as far as they are
    known."""

    attributes: dict[str, AbstractValue] = field(default_factory=dict)
    #: Attributes whose saved value has another structure than their later values.
    needs_started_flag: set[str] = field(default_factory=set)
    unchanged: set[str] = field(default_factory=set)


def _generalized(abstract: AbstractValue) -> AbstractValue:
    """Returns a copy that refers to no value, cell or symbolic size of the current conversion."""
    abstract = abstract.widened().forget_sizes_after(-1)
    return replace(
        abstract, items=tuple(map(_generalized, abstract.items)), sources=frozenset(), held=None
    )


class State:
    """Replaces the state attributes with graph inputs. ``histories`` has each sample run's earlier
    calls."""

    def __init__(
        self,
        vm: Interpreter,
        source: Source,
        layout: Layout,
        histories: dict[SampleRun, Sequence[Values]],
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
        initial = [joining.describe_content(vm.heap, cell) for cell in self._cells]
        seen = {
            run_id: paths.snapshot(vm, source.dry_run(vm, calls), self._cells)[len(calls) :]
            for run_id, calls in histories.items()
            if calls
        }
        for index, path in enumerate(self._paths):
            self._widen(path, [row[index] for row in seen.values()])
            try:
                layout.attributes[path] = _generalized(
                    joining.join(layout.attributes[path], initial[index].widened())
                )
            except Unmergeable:
                layout.needs_started_flag.add(path)
        self._outlines = [layout.attributes[path].outline() for path in self._paths]
        for index, path in enumerate(self._paths):
            initial_value = None if path in layout.needs_started_flag else initial[index]
            self._declare(
                index,
                initial_value,
                {
                    run_id: seen[run_id][index] if run_id in seen else initial_value
                    for run_id in histories
                },
            )
        if layout.needs_started_flag:
            flag = self._input(STARTED, Leaf(AbstractValue("number"), False, False))
            self._started = flag.with_samples({run_id: run_id in seen for run_id in histories})

    def begin(self) -> None:
        """Runs before the method: on the first call, restores the saved values that inputs cannot
        hold."""
        if self._started is not None and not self._g.decide(self._started):
            for path, cell, saved in zip(self._paths, self._cells, self._saved, strict=True):
                if path in self._layout.needs_started_flag:
                    self._vm.heap.put(cell, saved)

    def outputs(self) -> dict[str, Value]:
        """Returns the next state, once the method has been converted. Raises
        :class:`LayoutChanged`."""
        g, layout, values = self._g, self._layout, []
        for index, (path, cell) in enumerate(zip(self._paths, self._cells, strict=True)):
            final = joining.describe_content(self._vm.heap, cell)
            self._widen(path, [final])
            leaves = list(joining.leaves(layout.attributes[path], final))
            names = [getattr(leaf.held, "name", None) for leaf in leaves]
            if (
                names == [value.name for value in self._entering[index]]
                and path not in layout.needs_started_flag
            ):
                layout.unchanged.add(path)
            if (
                path in layout.unchanged
                or layout.attributes[path].outline() != self._outlines[index]
            ):
                raise LayoutChanged
            for leaf in leaves:
                value = leaf.value(g)
                if value.sequence:
                    stacked = g.op("ConcatFromSequence", value, axis=0, new_axis=1)
                    value = replace(stacked, shape=sizes.name_unknowns((None, *value.dims)))
                values.append(value)
        values += [g.constant(True)] * (self._started is not None)
        for cells in self._vm.loader.storages.values():
            if len(cells) > 1 and any(cell in self._saved for cell in cells):
                raise ExportError(
                    "an attribute that the model writes to is a view of another, which ONNX "
                    "cannot keep; give it memory of its own with clone()"
                )
        return {slot.output: value for slot, value in zip(self.slots, values, strict=True)}

    def _widen(self, path: str, seen: list[AbstractValue]) -> None:
        known = self._layout.attributes
        try:
            for abstract in seen:
                if abstract.kind == "stale":
                    raise Restart(abstract.held)
                known[path] = _generalized(
                    joining.join(known.get(path, abstract).widened(), abstract.widened())
                )
        except Unmergeable as error:
            raise ExportError(
                f"the attribute '{path}' changes from call to call in a way that ONNX cannot "
                f"represent: {error}"
            ) from None

    def _declare(
        self,
        index: int,
        initial_value: AbstractValue | None,
        by_run: dict[SampleRun, AbstractValue | None],
    ) -> None:
        g, path = self._g, self._paths[index]
        abstract = self._layout.attributes[path]
        leaves = list(joining.leaves(abstract, initial_value))
        sampled = {run_id: list(joining.leaves(abstract, seen)) for run_id, seen in by_run.items()}
        values = []
        for position, leaf in enumerate(leaves):
            value = self._input(path if len(leaves) == 1 else f"{path}.{position}", leaf)
            if leaf.listed and leaf.abstract.kind == "tensor":
                value = replace(
                    g.op("SplitToSequence", value, keepdims=0), shape=leaf.abstract.shape
                )
            values.append(
                value.with_samples(
                    {run_id: row[position].sample(run_id) for run_id, row in sampled.items()}
                )
            )
        self._entering.append(values)
        # Write into the saved tensor's cell, so that other references to it see the input too.
        content, saved = joining.build(abstract, iter(values), None), self._saved[index]
        if initial_value is not None and abstract.kind == "tensor":
            self._vm.heap.put(saved, content.content)
        else:
            self._vm.heap.put(self._cells[index], content)

    def _input(self, name: str, leaf: Leaf) -> Value:
        sample, abstract = leaf.sample(self._g.sample_runs[0]), leaf.abstract
        shape = (None, *(abstract.shape or ())) if leaf.listed else abstract.shape or ()
        if leaf.listed and abstract.kind == "tensor":
            empty = torch.zeros(
                [dim if isinstance(dim, int) else 0 for dim in shape], dtype=abstract.dtype
            )
            sample = torch.stack(sample) if sample else empty
        initial = torch.as_tensor(sample, dtype=abstract.dtype)
        self.slots.append(StateSlot(name, f"state.{name}", f"next_state.{name}", initial))
        self._g.main.inputs.append(self._g.variable(abstract.dtype, shape, name=f"state.{name}"))
        return self._g.main.inputs[-1]

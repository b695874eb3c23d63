"""``jitney.compile``: translates a model, writes it, and checks the file against the original."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from os import fspath
from pathlib import Path
from typing import Any

import torch

from jitney._native import native
from jitney.common.files import StrPath, atomic_path, paths
from jitney.common.modules import quiet_torchscript
from jitney.compiling.container import write_container
from jitney.compiling.report import Report
from jitney.compiling.translation import Translation, as_port_tensor
from jitney.errors import ExportError, InputError
from jitney.export.original import Original
from jitney.export.search import learn_shapes
from jitney.export.source import Source
from jitney.model import Model, load
from jitney.model.formats.examples import example_to_store
from jitney.model.formats.interface import Interface
from jitney.model.reference import perturbed_subject_of, subject_of
from jitney.model.saving import Dynamic, flat_example, free_axes
from jitney.model.signature import Signature, ValueSpec
from jitney.model.sources import ModelSource, files_of, load_as_torchscript
from jitney.verify.checking import Verdict, answers_to, check, refusals_among
from jitney.verify.comparison import measure_loss
from jitney.verify.probes import Probe, Probes, Values

# For the check that the file stores, as a part of an output's largest value.
_TOLERANCE, _LOSSY_TOLERANCE = 1e-3, 0.1


def compile(
    model: ModelSource,
    path: StrPath,
    example_inputs: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    example: Mapping[str, Any] | None = None,
    dynamic: Dynamic | bool = True,
    precision: str = "saved",
    op_libraries: Iterable[StrPath] = (),
    method: str | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Report:
    """Writes a model as a ``.jitney`` file, which runs without torch.

    The file is checked against the original, also at other sizes. If the model has anything that
    only torch can run, this raises :class:`ExportError` and writes nothing.

    Args:
        model: A module, a ``torch.export`` program, or a file of either kind.
        example_inputs: A tuple of the method's arguments, or its only argument. By default, the
            example that the file stores. The new file holds only generated data.
        example_kwargs: Arguments by name.
        example: Inputs under the signature's flat names, instead of the two above.
        dynamic: As for :func:`jitney.save`.
        precision: As for :func:`jitney.load`. The weights are stored as they are, and a CPU without
            bfloat16 computes in float32.
        progress: Called with a description of each step.
    """
    if precision not in ("saved", "bfloat16"):
        raise ExportError(f"precision is {precision!r}; use 'saved' or 'bfloat16'")
    libraries = paths(op_libraries)
    with ExitStack() as stack:
        temporary = stack.enter_context(atomic_path(path, [*files_of(model), *libraries]))
        for context in (quiet_torchscript(), torch.no_grad(), torch.random.fork_rng([])):
            stack.enter_context(context)
        progress("Loading")
        file, loaded = load_as_torchscript(
            stack, model, "compile", example_inputs, example_kwargs, libraries, method
        )
        given = example or flat_example(loaded, example_inputs, example_kwargs) or loaded.example
        source = Source(file, loaded)
        inputs, _ = source.complete_example(dict(given))
        fixed = {name: x for name, x in inputs.items() if isinstance(x, str | list)}
        translation = Translation(file, loaded, inputs, set(fixed))

        progress("Trying other sizes")
        original, probes = Original(loaded, source, inputs), Probes(inputs, loaded.stateful)
        signature = _signature(loaded.signature, original, probes, inputs, dynamic)
        interface = Interface(
            source.name,
            list(source.describe_arguments()),
            translation.result,
            {name: name for name in translation.inputs},
            fixed,
        )
        rounds = any(map(native.rounds_to_integers, loaded.info.operators))
        if rounds and precision == "bfloat16":
            raise ExportError("a quantized model cannot run in bfloat16; leave precision out")
        writer = _Writer(temporary, translation, interface, signature, original, loaded)

        progress("Checking")
        compiled = writer.write("float32", rounds)
        noise = perturbed_subject_of(lambda: loaded)
        tried = [
            probe
            for probe in probes.all(signature.free_axes(inputs), translation.thresholds)
            if all(call.get(name) == x for call in probe.calls for name, x in fixed.items())
        ]
        verdicts = [
            check(subject_of(compiled), probe, answers, original=noise, rounds=rounds)
            for probe in tried
            if (answers := original.answers(probe))
        ]
        _require_agreement(verdicts, original)
        error = None
        if precision == "bfloat16":
            error = _bfloat16_error(writer.write(precision, True), original, tried[0])
    return Report(
        fspath(path),
        signature,
        tuple(fixed),
        tuple(loaded.info.state),
        refusals_among(verdicts),
        tuple(verdict.probe.label for verdict in verdicts if verdict.outcome == "wrong"),
        sum(verdict.agreed for verdict in verdicts),
        max(verdict.error for verdict in verdicts),
        precision,
        error,
    )


def _signature(
    stored: Signature, original: Original, probes: Probes, inputs: Values, dynamic: Dynamic | bool
) -> Signature:
    """The model's own signature if that has every shape, and otherwise a learned one."""
    declared = {spec.name: spec for spec in stored.inputs}
    tensors = [declared.get(name) for name, value in inputs.items() if torch.is_tensor(value)]
    free = None if dynamic is True else free_axes(dynamic or {}, inputs)
    if free is None and all(spec and spec.shape is not None for spec in tensors):
        free = stored.free_axes(inputs)
    learned = learn_shapes(original, probes, inputs, free)

    def described(spec: ValueSpec, value: Any) -> ValueSpec:
        if torch.is_tensor(value):
            return spec
        optional = declared.get(spec.name, spec).optional
        return replace(ValueSpec(**native.flat_spec(spec.name, value)), optional=optional)

    outputs = original.run(inputs)
    return Signature(
        tuple(described(spec, inputs[spec.name]) for spec in learned.inputs),
        tuple(described(spec, outputs[spec.name]) for spec in learned.outputs),
    )


def _require_agreement(verdicts: list[Verdict], original: Original) -> None:
    """A file may refuse some sizes, such as those that leave a tensor empty. It may differ on a
    minority of generated inputs, if the original's own answer to them depends on rounding."""
    outcomes = Counter(verdict.outcome for verdict in verdicts)
    for verdict in verdicts:
        probe = verdict.probe
        if verdict.outcome == "same" or (verdict.outcome == "refused" and probe.resizes):
            continue
        if (
            verdict.outcome == "wrong"
            and verdict is not verdicts[0]
            and outcomes["wrong"] <= outcomes["same"]
            and original.sensitivity(verdict.calls, original.answers(probe)[verdict.agreed])
        ):
            continue
        raise ExportError(
            f"cannot compile the model: on {probe.label}, {verdict.problem}. Rewrite that part, or "
            "keep to jitney.load"
        )


def _bfloat16_error(compiled: Model, original: Original, probe: Probe) -> float | None:
    if not any("bfloat16" in step for step in compiled.info.optimizations):
        return None
    answers = answers_to(subject_of(compiled), probe.calls)
    return measure_loss(answers, original.answers(probe)).error


class _Writer:
    def __init__(
        self,
        path: Path,
        translation: Translation,
        interface: Interface,
        signature: Signature,
        original: Original,
        loaded: Model,
    ) -> None:
        self._path, self._tensors = path, dict(translation.program.tensors)
        self._metadata = interface.metadata(signature, {}) | {
            "data_branch": loaded.info.data_branch
        }
        self._program = {
            "inputs": _ports(signature.inputs, translation.inputs),
            "outputs": _ports(signature.outputs, translation.outputs),
            **translation.program.as_json(),
        }
        self._check: dict[str, list[str]] = {}
        if generated := _generated_call(original, translation.inputs, interface.fixed):
            ports = translation.inputs, translation.outputs
            for side, values, names in zip(("inputs", "outputs"), generated, ports, strict=True):
                stored = {f"check.{side}.{name}": as_port_tensor(values[name]) for name in names}
                self._check[side] = list(stored)
                self._tensors |= stored

    def write(self, precision: str, lossy: bool) -> Model:
        tolerance = {"tolerance": repr(_LOSSY_TOLERANCE if lossy else _TOLERANCE)}
        stored_check = self._check | tolerance if self._check else None
        program = self._program | {"precision": precision, "check": stored_check}
        text = json.dumps(program, separators=(",", ":"))
        write_container(self._path, self._metadata | {"program": text}, self._tensors)
        return load(self._path)


def _generated_call(
    original: Original, like: Values, fixed: Values
) -> tuple[Values, Values] | None:
    inputs = example_to_store(lambda x: original.run(x | fixed), like, None)
    try:
        return (inputs, original.run(inputs | fixed)) if inputs or not like else None
    except InputError:
        return None


def _ports(specs: Iterable[ValueSpec], values: Values) -> list[dict[str, Any]]:
    shapes = {spec.name: spec.shape for spec in specs}
    return [
        {
            "name": name,
            "number": isinstance(value, int | float),
            "dtype": str(as_port_tensor(value).dtype).removeprefix("torch."),
            "shape": () if isinstance(value, int | float) else shapes[name],
        }
        for name, value in values.items()
    ]

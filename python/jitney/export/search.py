"""Converts and checks repeatedly, adjusting the conversion after each failed check."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from jitney._native import native
from jitney.errors import ExportError, InputError, LoadError, TimedOut
from jitney.export.conversion import Conversion, Plan, convert
from jitney.export.original import Original
from jitney.export.report import Report
from jitney.model import Model, load
from jitney.model.learning import learn_signature
from jitney.model.reference import subject_of
from jitney.model.signature import Signature, ValueSpec
from jitney.verify.checking import Verdict, check, refusals_among
from jitney.verify.probes import Axis, Probe, Probes, Values, resized

Progress = Callable[[str], None]
#: Writes a conversion, and returns the paths of its files.
Write = Callable[[Conversion], list[Path]]

_MAX_ROUNDS = 24
# Give up looking for a faulty operator once this many probes stay wrong as sample runs.
_MAX_UNEXPLAINED = 2
# The most axes of one input that a probe sets to 1 together.
_MAX_AXES_AT_ONE = 4
# Converting one level of nested blocks takes about this many of Python's frames.
_FRAMES_PER_LEVEL = 20
# The time limit of a check. It grows by as much again for each 0.1 s that the original takes.
_SECONDS_PER_CHECK = 2


def learn_shapes(
    original: Original, probes: Probes, example: Values, free: Mapping[Axis, str] | None
) -> Signature:
    """Finds which dimensions of the inputs the original accepts at other sizes."""
    labels = {spec.name: spec.labels for spec in original.signature.outputs}
    outputs = tuple(ValueSpec(name, labels=labels.get(name, ())) for name in original.run(example))
    declared = Signature(tuple(map(ValueSpec, example)), outputs)
    signature = learn_signature(declared, original.run, example, free)
    if free is not None:
        return signature
    fixed = {
        (spec.name, axis): f"{spec.name}_dim{axis}"
        for spec in signature.inputs
        for axis, dim in enumerate(spec.shape or ())
        if isinstance(dim, int)
    }
    proportional: set[str] = set()
    for probe in probes.proportional(fixed):
        try:
            original.run(probe.calls[0])
            proportional |= probe.resizes
        except InputError:
            continue
    return _with_dims(
        signature, lambda axis, dim: fixed[axis] if fixed.get(axis) in proportional else dim
    )


def _with_dims(signature: Signature, change: Callable[[Axis, int | str], int | str]) -> Signature:
    inputs = (
        replace(spec, shape=tuple(change((spec.name, i), dim) for i, dim in enumerate(spec.shape)))
        if spec.shape is not None
        else spec
        for spec in signature.inputs
    )
    return replace(signature, inputs=tuple(inputs))


class Search:
    def __init__(
        self, plan: Plan, original: Original, probes: Probes, write: Write, progress: Progress
    ) -> None:
        self._plan, self._original, self._probes = plan, original, probes
        self._write, self._progress = write, progress
        self._example = plan.sample_runs[0][-1]
        self._first_sample_runs = list(plan.sample_runs)
        #: The probes that have been added as sample runs, by probe and call. None marks one whose
        #: path did not convert.
        self._sampled: dict[tuple[Probe, int], Sequence[Values] | None] = {}
        self._fixed: dict[str, str] = {}
        self._inconclusive: set[Probe] = set()
        self._thresholds: set[int | float] = set()
        with_nan = Probes(self._example, bool(plan.source.state), nan=True).all({})
        self._nan_probes = [probe for probe in with_nan if probe.label.startswith("a NaN")]

    def run(self) -> Report:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + _FRAMES_PER_LEVEL * self._plan.source.block.depth)
        try:
            return self._search()
        finally:
            sys.setrecursionlimit(limit)

    def _search(self) -> Report:
        for _ in range(_MAX_ROUNDS):
            self._progress("Converting")
            exported = None  # The last round's holds a copy of the weights.
            conversion = self._convert()
            files = self._write(conversion)
            exported = self._load(files[0])
            if exported is None:
                continue
            self._thresholds |= conversion.g.thresholds
            probes = self._probes.all(self._free, self._thresholds)
            verdicts = self._check(conversion, exported, probes)
            untested = self._untested(conversion, verdicts)
            if self._revise(conversion, verdicts, bool(untested)):
                continue
            with_nan = self._check(conversion, exported, self._nan_probes)
            with_ones = self._check(conversion, exported, self._probes_of_ones())
            if not self._refuse_wrong(with_nan, with_ones):
                return self._report(conversion, files, verdicts + with_nan + with_ones, untested)
        raise ExportError(
            "cannot export the model: each attempt finds another path through its branches; "
            "try fewer free dimensions"
        )

    @property
    def _free(self) -> dict[Axis, str]:
        return self._plan.signature.free_axes(self._example)

    def _convert(self) -> Conversion:
        """Converts the model. If that fails, drops the sample runs with other sizes or scalars,
        newest first, so that the file refuses their paths."""
        while True:
            live = {
                key: calls
                for key, calls in self._sampled.items()
                if calls is not None and key[0].resizes.isdisjoint(self._fixed)
            }
            self._plan.sample_runs = [*self._first_sample_runs, *live.values()]
            try:
                return convert(self._plan)
            except ExportError:
                optional = [key for key in live if not key[0].same_form]
                if not optional:
                    raise
                self._sampled[optional[-1]] = None

    def _load(self, path: Path) -> Model | None:
        try:
            return load(path)
        except LoadError as error:
            if self._plan.adjustments.check_operators:
                raise ExportError(f"the exported file does not load: {error}") from None
        self._plan.adjustments.check_operators = True
        return None

    def _check(self, conversion: Conversion, exported: Model, probes: list[Probe]) -> list[Verdict]:
        verdicts = []
        for index, probe in enumerate(probes):
            self._progress(f"Checking {probe.label} ({index + 1} of {len(probes)})")
            if probe not in self._inconclusive and (answers := self._original.answers(probe)):
                lossy = conversion.vm.calls.dispatcher.lossy
                verdicts.append(self._check_probe(exported, probe, answers, lossy))
        return verdicts

    def _probes_of_ones(self) -> list[Probe]:
        """Probes with several axes at size 1, which can make a transposed tensor contiguous."""
        free, probes = self._free, []
        # Inputs that have the same shape usually have to be resized together.
        labels_by_axis: dict[Any, set[str]] = defaultdict(set)
        for (name, axis), label in free.items() if self._plan.source.sees_layout else ():
            labels_by_axis[self._example[name].shape, axis].add(label)
        for count in range(2, _MAX_AXES_AT_ONE + 1):
            for chosen in itertools.combinations(labels_by_axis, count):
                if len({shape for shape, _ in chosen}) == 1:
                    labels = sorted(set().union(*(labels_by_axis[key] for key in chosen)))
                    inputs = resized(self._example, [a for a in free if free[a] in labels], 1)
                    probes.append(Probe(f"{' = '.join(labels)} = 1", (inputs,), frozenset(labels)))
        return probes

    def _refuse_wrong(self, with_nan: list[Verdict], with_ones: list[Verdict]) -> bool:
        """Makes the file refuse the inputs of these wrong answers, which no other lowering would
        fix. Returns whether there were any."""
        adjustments = self._plan.adjustments
        loses_nan = [verdict for verdict in with_nan if verdict.outcome == "wrong"]
        wrong_at_one = [
            verdict.probe.resizes
            for verdict in with_ones
            if verdict.outcome == "wrong"
            and not self._original.sensitivity(verdict.calls, self._answer(verdict))
        ]
        adjustments.refuse_nan |= bool(loses_nan)
        adjustments.refuse_ones.update(wrong_at_one)
        return bool(loses_nan or wrong_at_one)

    def _check_probe(
        self, exported: Model, probe: Probe, answers: list[Values], lossy: bool
    ) -> Verdict:
        """Checks one probe under a time limit, since a loop that ends in the original may never end
        in the exported file."""
        seconds = _SECONDS_PER_CHECK * (1 + self._original.slowest * 10)
        has_timed_out = False

        def limited_subject() -> Callable[[Values], Values]:
            call = subject_of(exported)()

            def limited(inputs: Values) -> Values:
                nonlocal has_timed_out
                try:
                    with closing(native.TimeLimit(seconds)):
                        return call(inputs)
                except TimedOut as error:
                    has_timed_out = True
                    raise InputError(str(error)) from None

            return limited

        verdict = check(
            limited_subject,
            probe,
            answers,
            original=self._original.subject,
            perturb=self._original.other_answers,
            rounds=lossy,
            nan_spreads=True,
        )
        if verdict.outcome == "refused" and has_timed_out:
            problem = f"it does not end within {seconds:.0f} s"
            return replace(verdict, outcome="wrong", problem=problem)
        return verdict

    def _untested(self, conversion: Conversion, verdicts: list[Verdict]) -> tuple[str, ...]:
        left = {(node, side) for node in conversion.vm.branches for side in (True, False)}
        for verdict in verdicts:
            if left and verdict.agreed:
                left -= self._original.sides_taken(verdict.probe, verdict.agreed)
        return tuple(
            sorted({f"{'if' if side else 'else'} of {node.location()}" for node, side in left})
        )

    def _revise(self, conversion: Conversion, verdicts: list[Verdict], untested: bool) -> bool:
        """Adjusts the plan for the failed checks, and returns whether to convert again. Raises
        :class:`ExportError` if an answer is wrong and nothing is left to try."""
        adjustments = self._plan.adjustments
        refusals = {refusal.reason: refusal for refusal in conversion.g.refusals.values()}
        failing = [verdict for verdict in verdicts if verdict.outcome != "same"]
        faulty = [verdict for verdict in failing if verdict.problem not in refusals]
        again = (bool(faulty) or untested) and not adjustments.check_operators
        adjustments.check_operators |= again

        # Adding a failed probe as a sample run converts the path that it takes, and tests each
        # operator on its values.
        new: dict[str, Verdict] = {}
        for verdict in failing:
            refusal = refusals.get(verdict.problem)
            if (verdict.probe, verdict.agreed) not in self._sampled and not (
                refusal and refusal.final
            ):
                new.setdefault(verdict.problem if refusal else verdict.outcome, verdict)
        tried = {key[0] for key in self._sampled}
        already_tried = {verdict.problem for verdict in failing if verdict.probe in tried}
        unexplained = sum(v.outcome == "wrong" and v.probe in tried for v in failing)
        for verdict in new.values():
            wrong = verdict.outcome == "wrong"
            if unexplained < _MAX_UNEXPLAINED if wrong else verdict.problem not in already_tried:
                self._sampled[verdict.probe, verdict.agreed] = verdict.calls
                again = True
        if again:
            return True
        return self._handle_wrong_answers(conversion, verdicts) or self._handle_refusals(
            verdicts, conversion
        )

    def _handle_wrong_answers(self, conversion: Conversion, verdicts: list[Verdict]) -> bool:
        """Handles inputs on which every operator is right by itself, but the whole model is wrong.
        Returns whether to convert again."""
        wrong = [verdict for verdict in verdicts if verdict.outcome == "wrong"]
        sensitive = [v for v in wrong if self._original.sensitivity(v.calls, self._answer(v))]
        if len(sensitive) <= sum(verdict.outcome == "same" for verdict in verdicts):
            self._inconclusive.update(verdict.probe for verdict in sensitive)
            wrong = [verdict for verdict in wrong if verdict not in sensitive]
        if not wrong:
            return False
        if conversion.g.has_fast_gates:
            self._plan.adjustments.precise_gates = True
            return True
        verdict = min(wrong, key=lambda verdict: len(verdict.probe.resizes))
        if not verdict.probe.resizes:
            cause = self._original.sensitivity(verdict.calls, self._answer(verdict))
            if rounding := sorted(conversion.vm.calls.dispatcher.rounding):
                raise ExportError(
                    f"cannot export the model: on {verdict.probe.label}, in ONNX Runtime "
                    f"{verdict.problem}, since {', '.join(rounding)} rounds to integers, and the "
                    "model magnifies a value that rounds the other way. Export the model from "
                    "before it was quantized, or try an example that is typical of real inputs"
                )
            raise ExportError(
                f"cannot export the model: on {verdict.probe.label}, in ONNX Runtime "
                f"{verdict.problem}. {cause or 'Each operator is right by itself'}"
                "; try an example that is typical of real inputs"
            )
        self._fix_dimensions(
            verdict.probe.resizes, f"with {verdict.probe.label}, {verdict.problem}"
        )
        return True

    def _answer(self, verdict: Verdict) -> Values:
        return self._original.answers(verdict.probe)[verdict.agreed]

    def _handle_refusals(self, verdicts: list[Verdict], conversion: Conversion) -> bool:
        first = verdicts[0]
        if first.outcome == "refused":
            refusals = conversion.g.refusals.values()
            loops = {loop for r in refusals if r.reason == first.problem for loop in r.loops[-1:]}
            if loops <= self._plan.adjustments.unmerged:
                raise ExportError(
                    f"cannot export the model: on {first.probe.label}, {first.problem}"
                )
            self._plan.adjustments.unmerged |= loops
            return True
        for label in dict.fromkeys(self._free.values()):
            own = [verdict for verdict in verdicts if verdict.probe.resizes == {label}]
            if own and all(verdict.outcome == "refused" and not verdict.agreed for verdict in own):
                self._fix_dimensions(frozenset([label]), own[0].problem)
                return True
        return False

    def _fix_dimensions(self, labels: frozenset[str], reason: str) -> None:
        self._fixed |= dict.fromkeys(sorted(labels), reason)
        self._plan.signature = _with_dims(
            self._plan.signature,
            lambda axis, dim: self._example[axis[0]].shape[axis[1]] if dim in labels else dim,
        )

    def _report(
        self,
        conversion: Conversion,
        files: list[Path],
        verdicts: list[Verdict],
        untested: tuple[str, ...],
    ) -> Report:
        routes = conversion.vm.calls.dispatcher
        return Report(
            files=tuple(map(str, files)),
            opset=self._plan.opset,
            target=self._plan.target,
            route="+".join(sorted(routes.taken)) or "jitney",
            routes={route: sorted(names) for route, names in sorted(routes.taken.items())},
            signature=conversion.signature,
            free_dimensions=tuple(dict.fromkeys(self._free.values())),
            fixed_dimensions=self._fixed,
            fixed_inputs=tuple(conversion.interface.fixed),
            state={slot.input: slot.output for slot in conversion.interface.state},
            refusals=refusals_among(verdicts),
            untested_branches=untested,
            checks=sum(verdict.agreed for verdict in verdicts),
            inconclusive=tuple(sorted(probe.label for probe in self._inconclusive)),
            largest_error=max(verdict.error for verdict in verdicts),
            lossy=routes.lossy,
        )

"""Calibrates a model's sites, and selects a bit width for each."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jitney.common.nested import leaves, map_leaves
from jitney.errors import Error, InputError
from jitney.quantization.grid import Bits, Grid, GroupSize, check_group
from jitney.quantization.packed import PackedLayer
from jitney.quantization.sites import Site
from jitney.verify.comparison import Loss, measure_loss, relative_error

#: Runs a model on each sample in turn, from its saved state.
Run = Callable[[Sequence[Any]], list[Any]]
#: Builds the finished model from a packed layer for each site, and returns a function that runs it.
Finish = Callable[[list[PackedLayer]], Run]
#: Wraps a long loop, given its description, as ``rich.progress.track`` does.
Progress = Callable[[Sequence[Any], str], Iterable[Any]]

# Odd widths above 3 save little over their neighbours, and would make the search longer.
_SEARCHED_WIDTHS = (2, 3, 4, 6, 8)
# The largest relative error that freezing and folding may cause, before any weight is rounded. It
# allows for the last bits of bfloat16.
_MAX_REWRITING_ERROR = 0.03


@dataclass(frozen=True)
class Settings:
    """The options of :func:`jitney.quantize`."""

    bits: Bits | None = None
    group_size: GroupSize = "auto"
    activation_group: int | None = 128
    max_error: float | None = None
    calibrate: bool = True
    generated: bool = False
    progress: Progress = lambda items, description: items

    def __post_init__(self) -> None:
        self.grids()
        check_group("activation_group", self.activation_group)
        if self.max_error is not None and not self.max_error > 0:
            raise Error(f"max_error is {self.max_error}; give a relative error such as 0.02")

    def grids(self) -> list[Grid]:
        """The grids that a layer may use, narrowest first."""
        searching = self.max_error is not None
        default = _SEARCHED_WIDTHS[0] if searching else 8
        first = Grid.choose(default if self.bits is None else self.bits, self.group_size)
        wider = [bits for bits in _SEARCHED_WIDTHS if searching and bits > first.bits]
        return [first, *(Grid.choose(bits, self.group_size) for bits in wider)]


@dataclass(frozen=True)
class Models:
    #: The user's model, with no rewrite. Every error is measured against it.
    original: Run
    #: The model with each layer replaced by its site.
    through_sites: Run
    finish: Finish


@dataclass(frozen=True)
class Selection:
    layers: list[PackedLayer]  # One for each site.
    calibrated: bool
    loss: Loss | None


@torch.no_grad()
def select_layers(
    sites: list[Site], models: Models, samples: Sequence[Any], settings: Settings
) -> Selection:
    """Returns a packed layer for each site. The last call of ``models.finish`` is with these
    layers."""
    if not samples and settings.max_error is not None:
        raise Error("max_error is measured on sample inputs; pass samples (--input)")
    original, run = _repeatable(models.original), _repeatable(models.through_sites)
    calibrate = settings.calibrate and not settings.generated
    calibration_set, held_out = _hold_out(original, samples) if calibrate else ([], samples)
    expected = original(held_out)
    if (error := relative_error(run(held_out), expected)) > _MAX_REWRITING_ERROR:
        raise Error(
            f"cannot quantize this model: rewriting it changes its outputs by {error:.3g} "
            "before any weight is rounded. It may depend on its tensors' strides or last bits"
        )
    for sample in settings.progress(calibration_set, "Calibrating") if calibration_set else ():
        for site in sites:
            site.recording = True
        run([sample])
    for site in sites:
        site.recording = False

    grids = settings.grids()
    options = [
        [site.pack(grid, settings.activation_group) for grid in grids]
        for site in settings.progress(sites, "Rounding")
    ]

    def error_with(choice: Sequence[int | None]) -> float:
        for site, layers, index in zip(sites, options, choice, strict=True):
            site.layer = None if index is None else layers[index]
        return relative_error(run(held_out), expected)

    limit = settings.max_error
    choices = [[0] * len(sites)]
    if limit is not None:
        choices = _search(sites, options, error_with, settings, limit)
    # The finished model fuses activations, so it may exceed a limit that the sites only just met.
    for choice in choices:
        layers = [layers[index] for layers, index in zip(options, choice, strict=True)]
        finished = _repeatable(models.finish(layers))
        if not samples:
            return Selection(layers, False, None)
        loss = measure_loss(finished(held_out), expected)
        if limit is None or loss.error <= limit:
            return Selection(layers, bool(calibration_set), loss)
    raise Error(
        f"no choice of widths keeps the error within {limit:g}: the closest, with 8 bits "
        f"everywhere, is {loss.error:.3g}. Raise max_error, or try a smaller activation group"
    )


def _repeatable(run: Run) -> Run:
    """Seeds torch's generator for each run, so that a model's random numbers do not count as
    error."""

    def seeded(samples: Sequence[Any]) -> list[Any]:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            return run(samples)

    return seeded


def _hold_out(run: Run, samples: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """Splits the samples: three quarters to calibrate on, and the rest to measure on, since the
    error on calibration data is too low. A single sample is split by rows if the model allows that,
    and is otherwise used only to measure."""
    if len(samples) != 1:
        return [s for i, s in enumerate(samples) if i % 4 != 1], samples[1::4]
    sizes = {len(leaf) for leaf in leaves(samples) if isinstance(leaf, Tensor) and leaf.dim() > 0}
    if len(sizes) != 1 or max(sizes) < 2:
        return [], samples
    held = torch.arange(max(sizes)) % 4 == 1

    def rows(mask: Tensor) -> Any:
        return map_leaves(samples[0], lambda v: v[mask] if getattr(v, "ndim", 0) > 0 else v)

    try:
        run([rows(~held), rows(held)])
    except InputError:
        return [], samples
    return [rows(~held)], [rows(held)]


def _search(
    sites: list[Site],
    options: list[list[PackedLayer]],
    error_with: Callable[[Sequence[int | None]], float],
    settings: Settings,
    limit: float,
) -> list[list[int]]:
    """Widens layers greedily, by the error removed per byte, until the error is within ``limit``.

    Returns that choice of a grid for each site, followed by ever wider choices to fall back on. The
    last has the widest grid everywhere.
    """
    grids = settings.grids()
    widest = [len(grids) - 1] * len(sites)
    if error_with(widest) > limit:
        return [widest]
    # Assume that the layers' contributions to the squared output error add up, and that each is
    # proportional to the layer's own squared error.
    probe = min(range(len(grids)), key=lambda index: abs(grids[index].bits - 4))
    steps: list[tuple[float, int]] = []
    for i, site in enumerate(settings.progress(sites, "Weighing layers")):
        own = [site.error(grid) ** 2 for grid in grids]
        alone = error_with([probe if other is site else None for other in sites])
        effect = min(alone, 1e6) ** 2 / max(own[probe], 1e-30)
        gain = float("inf")
        for k, (narrow, wide) in enumerate(itertools.pairwise(options[i])):
            # Cap the gain at the previous step's, so that sorting keeps a layer's steps in order.
            gain = min(gain, effect * (own[k] - own[k + 1]) / max(wide.nbytes - narrow.nbytes, 1))
            steps.append((gain, i))
    order = [i for _, i in sorted(steps, key=lambda step: -step[0])]

    def after(count: int) -> list[int]:
        return [order[:count].count(i) for i in range(len(sites))]

    # The error need not fall monotonically. Still, bisection ends on a count that it found within
    # the limit, or on the last count, which was tested above.
    first = bisect.bisect(range(len(order)), False, key=lambda n: error_with(after(n)) <= limit)
    spare = len(order) - first
    counts = {first + min(2**power - 1, spare) for power in range(spare.bit_length() + 1)}
    return list(map(after, sorted(counts)))

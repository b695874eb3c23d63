"""Draws latency against throughput."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from jitney.bench.measurement import Measurement
from jitney.common.files import StrPath, atomic_path
from jitney.errors import Error

_LABELS = {"rate": "{:g}/s", "concurrency": "{} at once", "batch_size": "batch {}"}


def format_of(path: Path) -> str:
    kind = path.suffix.removeprefix(".").lower()
    if kind not in FigureCanvasBase.get_supported_filetypes():
        raise Error(f"cannot draw '{path}'; end its name with .png, .svg or .pdf")
    return kind


def plot(
    measurements: Sequence[Measurement], path: Path, title: str, sources: Sequence[StrPath] = ()
) -> None:
    """Plots one line along the first of rate, concurrency and batch size that varies."""
    varying = [key for key in _LABELS if len({getattr(m, key) for m in measurements}) > 1]
    along, *others = varying or ["batch_size"]
    lines = defaultdict(list)
    for m in measurements:
        lines["".join(f", {_LABELS[key].format(getattr(m, key))}" for key in others)].append(m)

    figure = Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    for index, (label, points) in enumerate(lines.items()):
        rates, colour = [m.rows_per_second for m in points], f"C{index}"
        axes.plot(rates, [1e3 * m.p50 for m in points], "o-", c=colour, label=f"median{label}")
        axes.plot(rates, [1e3 * m.p99 for m in points], ".--", c=colour, label=f"p99{label}")
        for m in points:
            text = _LABELS[along].format(getattr(m, along)) + ("*" if m.warnings else "")
            at = m.rows_per_second, 1e3 * m.p50
            axes.annotate(text, at, (7, -10), textcoords="offset points", size=9, c=colour)
    doubtful = "  (* has a warning)" if any(m.warnings for m in measurements) else ""
    axes.set_title(title, parse_math=False)
    axes.set(xlabel=f"Rows a second{doubtful}", ylabel="Latency (ms)", yscale="log")
    axes.set_xlim(0, 1.15 * max(m.rows_per_second for m in measurements))
    axes.set_ylim(600 * min(m.p50 for m in measurements), 1600 * max(m.p99 for m in measurements))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(frameon=False, loc="upper left")
    with atomic_path(path, sources) as temporary:
        figure.savefig(temporary, format=format_of(path), dpi=120)

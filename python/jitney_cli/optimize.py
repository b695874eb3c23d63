"""jitney optimize"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import jitney
from jitney.tuning.report import Candidate, Report, Setting
from rich.filesize import decimal

from jitney_cli.display import duration, measured_on, print_json, print_table, status
from jitney_cli.inputs import inputs_for


def optimize_model(
    path: Path, folder: Path, specs: Sequence[str], p99: float | None, as_json: bool, **options: Any
) -> None:
    inputs = inputs_for(path, specs, options["op_libraries"], options["method"])
    with status(each=True) as progress:
        report = jitney.optimize(
            path,
            folder,
            example=inputs.values,
            free=inputs.free or None,
            calibrate=not inputs.generated,  # Random data cannot calibrate.
            p99=None if p99 is None else p99 / 1e3,
            progress=progress,
            **options,
        )
    if as_json:
        print_json(report)
        return
    lossy = options["max_error"] is not None
    _print(report, lossy)
    if lossy:
        click.echo(measured_on(report.measured_on))


def _print(report: Report, lossy: bool) -> None:
    heads = ["Candidate", "Speed-up", "Median", "p99", "Rows/s", "Error", "Size"]
    built = [row for row in report.candidates if row.setting or row.bytes]
    table = list(map(_cells, built))
    if lossy and report.winner.choices:
        heads.append("Top choices changed")
        for cells, row in zip(table, built, strict=True):
            cells.append(f"{row.changed_choices} of {row.choices}")
    print_table(heads, table)
    for row in report.candidates:
        if row.dropped:
            click.echo(f"Dropped {row.name}: {row.dropped}")
    click.echo(f"\nWrote {report.folder}: {report.winner.name}, {_setting(report.winner.setting)}")


def _cells(row: Candidate) -> list[str]:
    timing = ["dropped", "", "", ""]
    if row.median and row.p99:
        timing = [f"{row.speedup:.2f}x", *map(duration, (row.median, row.p99))]
        timing.append(f"{row.throughput:,.0f}")
    return [row.name, *timing, f"{row.error:.2g}", decimal(row.bytes or 0)]


def _setting(setting: Setting | None) -> str:
    if setting is None:
        return ""
    parts = {"workers": setting.workers, "threads": setting.threads, "batch": setting.batch_size}
    return ", ".join(f"{name} {count}" for name, count in parts.items() if count)

"""jitney split"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import jitney
from rich.filesize import decimal

from jitney_cli.display import duration, print_json, print_table, status
from jitney_cli.inputs import inputs_for


def split_model(
    path: Path, folder: Path, specs: Sequence[str], as_json: bool, **options: Any
) -> None:
    inputs = inputs_for(path, specs, options["op_libraries"], options["method"])
    with status() as progress:
        report = jitney.split(
            path,
            folder,
            example=inputs.values,
            free=inputs.free or None,
            progress=progress,
            **options,
        )
    if as_json:
        print_json(report)
        return
    print_table(
        ["Stage", "Time", "Weights", "Outputs"],
        [
            [s.file, duration(s.seconds), decimal(s.weight_bytes), decimal(s.output_bytes)]
            for s in report.stages
        ],
    )
    click.echo(f"\nBy {report.by}, the largest stage is {report.imbalance - 1:.0%} over the mean")
    if report.obstacle:
        click.echo(f"The largest layer cannot be cut: {report.obstacle}")
    click.echo(f"Wrote {folder}, which gave the original's answers on {report.checks} inputs")

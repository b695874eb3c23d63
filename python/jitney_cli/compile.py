"""jitney compile"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import jitney
from jitney.compiling import Report
from rich.filesize import decimal

from jitney_cli.display import labelled_rows, print_json, status
from jitney_cli.export import dynamic_of
from jitney_cli.inputs import inputs_for


def compile_model(
    path: Path, output: Path, specs: Sequence[str], fixed: bool, as_json: bool, **options: Any
) -> None:
    inputs = inputs_for(path, specs, options["op_libraries"], options["method"])
    with status() as progress:
        report = jitney.compile(
            path,
            output,
            example=inputs.values,
            dynamic=not fixed and dynamic_of(inputs.free),
            progress=progress,
            **options,
        )
    if as_json:
        print_json(report)
    else:
        click.echo(_as_text(report))


def _as_text(report: Report) -> str:
    error = report.precision_error
    measured = "not measured, as this CPU lacks it" if error is None else f"an error of {error:.2g}"
    return labelled_rows(
        {
            "Wrote": [f"{report.file} ({decimal(Path(report.file).stat().st_size)})"],
            "Inputs": [str(x) for x in report.signature.inputs if x.name not in report.fixed_inputs]
            or ["none"],
            "Outputs": list(map(str, report.signature.outputs)),
            "State": list(report.state),
            "Fixed": [f"{name}: the file fixes its value" for name in report.fixed_inputs],
            "Refuses": [f"{'; '.join(cases[:3])}: {why}" for why, cases in report.refusals.items()],
            "Checked": [f"{report.checks} calls; the largest error is {report.largest_error:.2g}"],
            "Unchecked": [f"{x}, where rounding decides the answer" for x in report.inconclusive],
            "bfloat16": [measured] * (report.precision == "bfloat16"),
        }
    )

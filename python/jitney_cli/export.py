"""jitney export"""

import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import jitney
from jitney.export.report import Report
from jitney.model.saving import Dynamic
from jitney.verify.probes import Axis
from rich.filesize import decimal

from jitney_cli.display import labelled_rows, print_json, status
from jitney_cli.inputs import inputs_for


def export_model(
    path: Path,
    output: Path,
    specs: Sequence[str],
    fixed: bool,
    lowerings: Sequence[Path],
    op_libraries: Sequence[str],
    method: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    for file in lowerings:
        runpy.run_path(str(file))
    inputs = inputs_for(path, specs, op_libraries, method)
    with status() as progress:
        report = jitney.export_onnx(
            path,
            output,
            example=inputs.values,
            dynamic=not fixed and dynamic_of(inputs.free),
            op_libraries=op_libraries,
            method=method,
            progress=progress,
            **options,
        )
    if as_json:
        print_json(report)
    else:
        click.echo(_as_text(report))


def dynamic_of(free: Mapping[Axis, str]) -> Dynamic | bool:
    """The dimensions that --input names or, if it names none, all that can change."""
    dynamic: dict[str, dict[int, str]] = {}
    for (name, axis), label in free.items():
        dynamic.setdefault(name, {})[axis] = label
    return dynamic or True


def _as_text(report: Report) -> str:
    tolerance = (
        "the wider tolerance, as the model rounds internally" if report.lossy else "tolerance"
    )
    return labelled_rows(
        {
            "Wrote": [f"{file} ({decimal(Path(file).stat().st_size)})" for file in report.files],
            "Opset": [f"{report.opset} ({report.target})"],
            "Route": [
                ", ".join(f"{route} ({len(names)})" for route, names in report.routes.items())
            ],
            "Inputs": list(map(str, report.signature.inputs)) or ["none"],
            "Outputs": list(map(str, report.signature.outputs)),
            "State": [f"{given} <- {returned}" for given, returned in report.state.items()],
            "Free": [", ".join(report.free_dimensions) or "no dimension"],
            "Fixed": [f"{name}: {reason}" for name, reason in report.fixed_dimensions.items()]
            + [f"{name}: the export fixes its value" for name in report.fixed_inputs],
            "Refuses": [f"{'; '.join(cases[:3])}: {why}" for why, cases in report.refusals.items()],
            "Checked": [
                f"{report.checks} calls in ONNX Runtime, within {tolerance}; "
                f"the largest error is {report.largest_error:.2g}"
            ],
            "Unchecked": [f"the {side}, which no input took" for side in report.untested_branches]
            + [f"{case}, where rounding decides the answer" for case in report.inconclusive],
        }
    )

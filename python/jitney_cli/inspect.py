"""jitney inspect"""

import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import jitney
from rich.filesize import decimal

from jitney_cli.display import labelled_rows, print_json
from jitney_cli.inputs import given_or_stored_inputs


def inspect_model(
    path: Path,
    plan: bool,
    specs: Sequence[str],
    op_libraries: Sequence[str],
    method: str | None,
    as_json: bool,
) -> None:
    if specs and not plan:
        raise click.UsageError("--input is the call that --plan shows; add --plan")
    with warnings.catch_warnings(action="ignore", category=jitney.ModelWarning):
        model = jitney.load(path, op_libraries=op_libraries, method=method)
    explanation = model.explain_flat(given_or_stored_inputs(model, specs, path)) if plan else None
    info, signature = model.info, model.signature
    missing = []
    if any(spec.shape is None and not spec.optional for spec in signature.inputs):
        missing.append("signature")
    if signature.inputs and not model.example:
        missing.append("example")
    report: dict[str, Any] = {
        "file": str(path),
        "format": info.format,
        "file_bytes": sum(f.stat().st_size for f in (path.iterdir() if path.is_dir() else [path])),
        "weight_bytes": info.weight_bytes,
        "method": model.method_name,
        "methods": info.methods,
        **asdict(signature),
        "state": info.state,
        "operators": info.operators,
        "optimizations": info.optimizations,
        "missing": missing,
        "warnings": info.warnings,
    }
    if as_json:
        print_json(report | ({"plan": explanation.steps} if explanation else {}))
    else:
        click.echo(_as_text(report, signature) + (f"\n\n{explanation}" if explanation else ""))


def _as_text(report: dict[str, Any], signature: jitney.Signature) -> str:
    advice = {
        "signature": "a signature, so dtypes and shapes go unchecked; --input supplies one",
        "example": "an example, so commands need --input",
    }
    weights = decimal(report["weight_bytes"])
    rows = {
        "File": [f"{report['file']} ({report['format']})"],
        "Size": [f"{decimal(report['file_bytes'])}, with {weights} of weights"],
        "Methods": [", ".join(report["methods"])],
        "Inputs": list(map(str, signature.inputs)) or ["none"],
        "Outputs": list(map(str, signature.outputs)) or ["none"],
        "State": textwrap.wrap(", ".join(report["state"]) or "none", 80),
        "Operators": textwrap.wrap(", ".join(report["operators"]) or "none", 80),
        "Passes": report["optimizations"],
        "Missing": [advice[what] for what in report["missing"]],
        "Warnings": report["warnings"],
    }
    return labelled_rows(rows)

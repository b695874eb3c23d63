"""jitney prepare"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import jitney
from jitney.model.formats.labels import read_labels

from jitney_cli.display import print_json
from jitney_cli.inputs import inputs_for, read_inputs


def prepare_model(
    path: Path,
    output: Path,
    specs: Sequence[str],
    labels: Path | None,
    softmax: bool,
    store_example: bool | None,
    op_libraries: Sequence[str],
    method: str | None,
    as_json: bool,
    **steps: Any,
) -> None:
    if specs and (steps["tokenizer"] or path.is_dir()):
        raise click.UsageError("a model of text needs no --input; leave it out")
    if specs and any(steps[name] is not None for name in ("resize", "crop", "mean", "std")):
        # Only the input's size is used, so it may be an image although the model takes floats.
        model = jitney.load(path, op_libraries=op_libraries, method=method, optimize=False)
        untyped = tuple(replace(spec, dtype=None) for spec in model.signature.inputs)
        inputs = read_inputs(specs, replace(model.signature, inputs=untyped))
    else:
        inputs = inputs_for(path, specs, op_libraries, method)
    signature = jitney.prepare(
        path,
        output,
        inputs.values,
        free=inputs.declared if specs else None,
        labels=read_labels(labels) if labels else None,
        softmax=softmax,
        store_example=store_example,
        op_libraries=op_libraries,
        method=method,
        **steps,
    )
    if as_json:
        print_json(signature)
    else:
        click.echo(f"Wrote {output}: {signature}")

"""jitney run"""

from collections.abc import Sequence
from pathlib import Path

import click
import jitney
import numpy as np
from jitney.common.files import atomic_path, refuse_replacing

from jitney_cli.display import print_json
from jitney_cli.inputs import given_or_stored_inputs
from jitney_cli.outputs import as_array, as_json_object, writer_for

# For an output with labels: the rows to show, and the top classes of each row.
_MAX_ROWS, _TOP_CLASSES = 20, 5


def run_model(
    path: Path,
    specs: Sequence[str],
    output: Path | None,
    op_libraries: Sequence[str],
    method: str | None,
    device: str,
    as_json: bool,
) -> None:
    if output is not None:  # Before a run that may be slow.
        refuse_replacing(output, [path])
        write = writer_for(output)
    model = jitney.load(path, device, op_libraries, method)
    inputs = given_or_stored_inputs(model, specs, path)
    arrays = {name: as_array(value) for name, value in model.infer(inputs).items()}
    classes = {
        spec.name: spec.labels
        for spec in model.signature.outputs
        if spec.labels
        and spec.name in arrays
        and arrays[spec.name].shape[-1:] == (len(spec.labels),)
    }
    if output is not None:
        with atomic_path(output, [path]) as temporary:
            write(temporary, arrays, classes)
    if as_json:
        print_json(as_json_object(arrays), indent=None)
        return
    for name, array in arrays.items():
        click.echo(f"{name}: {array.dtype}{list(array.shape)}")
        if labels := classes.get(name):
            for row in array.reshape(-1, len(labels))[:_MAX_ROWS]:
                best = np.argsort(-row, kind="stable")[:_TOP_CLASSES]
                click.echo("  " + ", ".join(f"{labels[i]} ({row[i]:.3g})" for i in best))
        elif output is None:
            click.echo(np.array2string(array, threshold=200, max_line_width=100))

"""jitney run"""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import jitney
import numpy as np
import torch
from jitney.files import atomic_path

from jitney_cli.display import print_json
from jitney_cli.inputs import read_inputs

# How much is shown of an output that has labels.
_MAX_ROWS, _BEST = 20, 5


def run_model(
    path: Path,
    specs: Sequence[str],
    output: Path | None,
    op_libraries: Sequence[str],
    method: str | None,
    device: str,
    as_json: bool,
) -> None:
    model = jitney.load(path, device, op_libraries, method)
    inputs = read_inputs(specs, model.signature).values if specs else model.example
    needed = [spec.name for spec in model.signature.inputs if not spec.optional]
    if needed and not inputs and not specs:
        raise click.UsageError(
            f"{path} stores no example, so it needs --input for: {', '.join(needed)}. "
            f"For example: --input {needed[0]}=data.npy, or --input {needed[0]}=float32:1,3,224,224"
        )
    arrays = {name: _as_array(value) for name, value in model.infer(inputs).items()}
    if output is not None:
        _save(arrays, output)
    if as_json:
        print_json({name: _as_json(array) for name, array in arrays.items()}, indent=None)
        return
    for name, array in arrays.items():
        click.echo(f"{name}: {array.dtype}{list(array.shape)}")
        labels = next((spec.labels for spec in model.signature.outputs if spec.name == name), ())
        if labels and array.shape[-1:] == (len(labels),):
            for row in array.reshape(-1, len(labels))[:_MAX_ROWS]:
                best = np.argsort(-row, kind="stable")[:_BEST]
                click.echo("  " + ", ".join(f"{labels[i]} ({row[i]:.3g})" for i in best))
        elif output is None:
            click.echo(np.array2string(array, threshold=200, max_line_width=100))


def _as_array(value: Any) -> np.ndarray:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    # NumPy has no bfloat16.
    return (value.float() if value.dtype == torch.bfloat16 else value).to_dense().numpy(force=True)


def _as_json(array: np.ndarray) -> dict[str, Any]:
    dtype = "str" if array.dtype.kind == "U" else str(array.dtype)
    return {"dtype": dtype, "shape": list(array.shape), "data": array.ravel().tolist()}


def _save(arrays: dict[str, np.ndarray], path: Path) -> None:
    # np.savez takes names as keywords, so an output called "file" would break it.
    with atomic_path(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)

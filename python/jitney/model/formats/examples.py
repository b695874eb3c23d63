"""Stores signatures and examples in a TorchScript file's extra files. Files get shared, so a user's
own example is replaced by generated data unless they ask to keep it."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jitney._native import native
from jitney.model.formats.archives import copy_with_extra_files, extra_files
from jitney.model.model import Model
from jitney.model.signature import Signature
from jitney.verify.comparison import flatten_answer
from jitney.verify.dimensions import Run
from jitney.verify.probes import Values

_INDEX = "jitney.json"

Files = Mapping[str, bytes]


def example_to_store(run: Run, example: Values, store_example: bool | None) -> Values:
    """Chooses the example that a written file keeps.

    Args:
        run: Calls the model from its saved state.
        store_example: ``True`` keeps the example itself, and ``False`` nothing. ``None`` keeps
            generated inputs of the same dtypes and shapes, or nothing if the model rejects them.
    """
    if store_example is not None or not example:
        return dict(example) if store_example else {}
    return native.find_stand_in(lambda: lambda inputs: flatten_answer(run(inputs)), dict(example))


def shareable_example(model: Model, example: Values, store_example: bool | None) -> Values:
    """:func:`example_to_store` for a loaded model."""
    return example_to_store(lambda inputs: model.stream().infer(inputs), example, store_example)


def with_method(files: Files, method: str, signature: Signature, example: Values) -> Files:
    """Returns ``files`` with one method's signature and example replaced, old data included."""
    written = native.extra_files(method, signature, example)
    methods, index = _methods_in(files), json.loads(written[_INDEX])
    stale = {entry.get("file") for entry in methods.get(method, {}).get("example", ())}
    index["methods"] = methods | index["methods"]
    kept = {name: data for name, data in files.items() if name not in stale}
    return kept | written | {_INDEX: json.dumps(index).encode()}


def with_shareable_examples(model: Model, files: Files, store_example: bool | None) -> Files:
    """A model's extra files, with each stored example replaced as ``store_example`` asks."""
    for name in _methods_in(files).keys() & model.info.methods:
        method = model.method(name)
        example = shareable_example(method, method.example, store_example)
        files = with_method(files, name, method.signature, example)
    return files


def copy_for_sharing(model: Model, source: Path, target: Path, store_example: bool | None) -> None:
    """Copies the file of ``model``: byte for byte, unless its examples have to be replaced."""
    old = extra_files(source)
    new = old if store_example else with_shareable_examples(model, old, store_example)
    if _methods_in(old) == _methods_in(new) and {**old, _INDEX: b""} == {**new, _INDEX: b""}:
        shutil.copyfile(source, target)
    else:
        copy_with_extra_files(source, target, new)


def _methods_in(files: Files) -> dict[str, Any]:
    return json.loads(files[_INDEX])["methods"] if _INDEX in files else {}

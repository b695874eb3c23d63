"""``export_onnx``: loads a model, runs the search, and writes the checked files."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx
import torch

from jitney._native import native
from jitney.common.files import StrPath, atomic_path, paths
from jitney.common.modules import quiet_torchscript
from jitney.errors import ExportError, LoadError
from jitney.export.conversion import Conversion, Plan
from jitney.export.graph import opsets
from jitney.export.graph.runtime import import_onnxruntime
from jitney.export.original import Original
from jitney.export.report import Report
from jitney.export.search import Progress, Search, learn_shapes
from jitney.export.source import Source
from jitney.model import load
from jitney.model.formats.examples import example_to_store
from jitney.model.saving import Dynamic, flat_example, free_axes
from jitney.model.sources import ModelSource, files_of, load_as_torchscript
from jitney.verify.probes import Probes, Values

TARGETS = ("standard", "onnxruntime")


def export_onnx(
    model: ModelSource,
    path: StrPath,
    example_inputs: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    example: Mapping[str, Any] | None = None,
    dynamic: Dynamic | bool = True,
    opset: int = opsets.WRITTEN_FOR,
    target: str = "standard",
    store_example: bool | None = None,
    op_libraries: Iterable[StrPath] = (),
    method: str | None = None,
    progress: Progress = lambda _: None,
) -> Report:
    """Writes a module, a ``torch.export`` program, or a file of either kind, as ONNX.

    The file gives the original's answer or refuses the input. If no such file can be made, this
    raises :class:`ExportError` and writes nothing.

    Args:
        example_inputs: A tuple of the method's arguments, or its only argument. By default, the
            example that the file stores.
        example_kwargs: Arguments by name.
        example: Inputs under the signature's flat names, instead of the two above.
        dynamic: As for :func:`jitney.save`.
        target: ``onnxruntime`` allows that runtime's own operators, which are faster.
        store_example: As for :func:`jitney.save`. By default the file holds only generated data.
        progress: Called with a description of each step.
    """
    if not isinstance(opset, int) or not opsets.OLDEST <= opset <= opsets.NEWEST:
        raise ExportError(f"opset is {opset!r}; use {opsets.OLDEST} to {opsets.NEWEST}")
    if target not in TARGETS:
        raise ExportError(f"target is {target!r}; use {' or '.join(TARGETS)}")
    try:
        import_onnxruntime()
    except LoadError as error:
        raise ExportError(f"an export is checked in ONNX Runtime, and {error}") from None

    libraries = paths(op_libraries)
    with ExitStack() as stack:
        temporary = stack.enter_context(atomic_path(path, [*files_of(model), *libraries]))
        data = temporary.with_name(f"{Path(path).resolve().name}.data")
        for context in (quiet_torchscript(), torch.no_grad(), torch.random.fork_rng([])):
            stack.enter_context(context)
        progress("Loading")
        file, loaded = load_as_torchscript(
            stack, model, "export", example_inputs, example_kwargs, libraries, method
        )
        source = Source(file, loaded)
        given = dict(
            example or flat_example(loaded, example_inputs, example_kwargs) or loaded.example
        )
        inputs, defaulted = source.complete_example(given)

        progress("Trying other sizes")
        original, probes = Original(loaded, source, inputs), Probes(inputs, loaded.stateful)
        free = None if dynamic is True else free_axes(dynamic or {}, inputs)
        signature = learn_shapes(original, probes, inputs, free)
        sample_runs = [[inputs], [inputs, inputs]] if loaded.stateful else [[inputs]]
        plan = Plan(source, opset, target, signature, defaulted, list(sample_runs))
        writer = _Writer(temporary, data, inputs if store_example else {})
        report = Search(plan, original, probes, writer.write, progress).run()
        if store_example is None:
            writer.store_generated_example(inputs)
    return replace(
        report,
        files=(
            str(path),
            *(str(Path(path).resolve().with_name(Path(file).name)) for file in report.files[1:]),
        ),
    )


class _Writer:
    """Writes each conversion that the search tries, replacing the previous one."""

    def __init__(self, path: Path, data: Path, example: Values) -> None:
        self._path, self._data, self._example = path, data, example

    def write(self, conversion: Conversion) -> list[Path]:
        self._interface, self._signature = conversion.interface, conversion.signature
        serializer = conversion.serializer()
        self._data.unlink(missing_ok=True)
        with self._path.open("wb") as file:
            serializer.write(file, self._data if serializer.needs_data_file else None)
            self._metadata_offset = file.tell()
        self._write_metadata(self._example)
        return [self._path, self._data] if serializer.needs_data_file else [self._path]

    def store_generated_example(self, like: Values) -> None:
        """Stores generated inputs as the file's example. They are tested on the written file, which
        may refuse inputs that the original accepts."""
        native.release_free_memory()
        exported, fixed = load(self._path), self._interface.fixed
        generated = example_to_store(lambda x: exported.stream().infer(x | fixed), like, None)
        if generated:
            self._write_metadata(generated | fixed)

    def _write_metadata(self, example: Values) -> None:
        """Messages that follow each other merge, so this need not rewrite the graph."""
        model = onnx.ModelProto(producer_version=version("jitney"))
        onnx.helper.set_model_props(model, self._interface.metadata(self._signature, example))
        with self._path.open("ab") as file:
            file.truncate(self._metadata_offset)
            file.write(model.SerializeToString())

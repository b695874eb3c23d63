"""Quantizes Python modules and saved files."""

import functools
import gc
import statistics
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from jitney._native import native
from jitney.common.files import StrPath, atomic_path, paths
from jitney.common.modules import copy_module, quiet_torchscript
from jitney.common.nested import map_leaves
from jitney.common.scratch import scratch_folder
from jitney.errors import Error, InputError
from jitney.model import Model, load
from jitney.model.formats.archives import extra_files, save_module
from jitney.model.sources import ModelSource, files_of, load_as_torchscript
from jitney.quantization import modules
from jitney.quantization.graphs import GraphRewriter
from jitney.quantization.grid import Bits
from jitney.quantization.report import Data, LayerReport, Report
from jitney.quantization.selection import Layers, Models, Run, Selection, Settings, select_layers
from jitney.quantization.sites import Site, float_report


def quantize(
    model: ModelSource, bits: Bits | None = None, *, samples: Any = (), **options: Any
) -> nn.Module:
    """A new, scriptable module in eval mode, whose linear and convolution layers are packed.

    Layers that were trained on a grid keep exactly that grid.

    Args:
        model: A module, scripted or not, a ``torch.export`` program, or a file of either kind.
        bits: 2 to 8, or ``"ternary"``; by default 8. With ``max_error``, the narrowest to try.
        samples: Real inputs to calibrate and measure on. Each is a tensor, a tuple of arguments,
            or a dict of them by name.
        max_error: Picks each layer's width so that :attr:`Report.error` stays within this, or
            raises :class:`Error`.
        static: Fixes each activation's scale from the samples, so that bytes pass between layers.
            With ``max_error``, single layers may keep scales for each sample, or stay float.
        calibrate: ``False`` uses the samples only to measure.
        generated: The samples are random data, so they only measure, and the report says so.
        group_size: Inputs that share a weight scale: a multiple of 32, or ``None`` for a whole
            output channel. By default 32 up to 4 bits, 128 up to 7, and ``None`` for 8 and ternary.
        activation_group: Inputs that share an activation scale: by default 128.
        progress: Wraps long loops, as ``rich.progress.track`` does.
    """
    return quantize_with_report(model, bits, samples=samples, **options)[0]


def quantize_with_report(
    model: ModelSource, bits: Bits | None = None, *, samples: Any = (), **options: Any
) -> tuple[nn.Module, Report]:
    """As :func:`quantize`, and also returns a report of the widths, sizes and errors."""
    if isinstance(model, nn.Module) and not isinstance(model, torch.jit.ScriptModule):
        return _quantize_module(model, _as_samples(samples), Settings(bits, **options))
    with scratch_folder() as folder, quiet_torchscript():
        report = quantize_file(model, folder / "packed.pt", bits, samples=samples, **options)
        return torch.jit.load(folder / "packed.pt"), report


def quantize_file(
    source: ModelSource,
    target: StrPath,
    bits: Bits | None = None,
    *,
    samples: Any = (),
    op_libraries: Iterable[StrPath] = (),
    method: str | None = None,
    **options: Any,
) -> Report:
    """As :func:`quantize`, from file to file. Every method and extra file is kept.

    The samples are inputs for ``method``. Without samples, the error is measured on the stored
    example. It compares the written file with ``source`` as torch runs it.
    """
    libraries = paths(op_libraries)
    with quiet_torchscript(), ExitStack() as stack:
        file, original = load_as_torchscript(
            stack, source, "quantize", None, None, libraries, method
        )
        settings = Settings(bits, **options)
        inputs = [_flat_inputs(original, sample) for sample in _as_samples(samples)]
        data = _data_of(settings)
        if not inputs and original.example:
            inputs, data = [original.example], "stored example"
            settings = replace(settings, calibrate=False)
        _runner(original)(inputs[:1])  # The first call reveals state that a custom operator writes.

        temporary = stack.enter_context(atomic_path(target, [*files_of(source), *libraries]))
        report = _write_packed(file, original, temporary, method, inputs, settings, data)
        del original  # Timing loads the weights again.
        gc.collect()
        native.release_free_memory()
        if inputs:
            before = load(file, method=method)
            before.stream().infer(inputs[0])  # Its first call takes most memory, so it runs alone.
            after = load(temporary, method=method)
            report = replace(report, speedup=_speedup(before, after, inputs[0]))
    return report


def _write_packed(
    source: StrPath,
    original: Model,
    target: Path,
    method: str | None,
    inputs: list[Any],
    settings: Settings,
    data: Data,
) -> Report:
    rewriter = GraphRewriter(source, original, settings.static)
    if not rewriter.sites:
        raise Error("the model has no linear or convolution layer with float weights to pack")
    # Made now, since it loads the file again, and the rounded weights take no room yet.
    spare = [GraphRewriter(source, original, settings.static)]
    float_layers: list[LayerReport] = []

    def finish(layers: Layers) -> Run:
        final = spare.pop() if spare else GraphRewriter(source, original, settings.static)
        points = [point.quantization() for point in rewriter.points]
        save_module(final.packed(layers, points), target, extra_files(source))
        float_layers[:] = final.float_weights()
        return _runner(load(target, method=method))

    with rewriter.through_sites() as module:
        save_module(module, target, extra_files(source) if original.takes_text else None)
        through_sites = _runner(load(target, method=method, optimize=False))
        models = Models(_runner(original), through_sites, finish)
        selection = select_layers(rewriter.sites, models, inputs, settings)
    return _report(rewriter.sites, selection, float_layers, data)


def _quantize_module(
    original: nn.Module, samples: list[Any], settings: Settings
) -> tuple[nn.Module, Report]:
    original = copy_module(original).cpu().eval()
    model = modules.replace_attention(copy_module(original))
    layers, float_layers = modules.find_layers(model)
    site_layers: dict[nn.Module, modules.SiteLayer] = {
        layer: modules.SiteLayer(modules.site_of(layer, name), getattr(layer, "bias", None))
        for layer, name in layers.items()
    }
    model = modules.swap(model, lambda layer: site_layers.get(layer, layer))

    def with_layers(layers: Layers) -> nn.Module:
        packed: dict[nn.Module, nn.Module] = {
            site_layer: floats if layer is None else site_layer.finish(layer)
            for (floats, site_layer), layer in zip(site_layers.items(), layers, strict=True)
        }
        return modules.swap(copy_module(model), lambda layer: packed.get(layer, layer)).eval()

    sites = [site_layer.site for site_layer in site_layers.values()]
    models = Models(
        functools.partial(_call_all, original),
        functools.partial(_call_all, model),
        lambda layers: functools.partial(_call_all, with_layers(layers)),
    )
    selection = select_layers(sites, models, samples, settings)
    return with_layers(selection.layers), _report(
        sites, selection, float_layers, _data_of(settings)
    )


def _call_all(module: nn.Module, samples: Sequence[Any]) -> list[Any]:
    if not samples:
        return []

    def own(values: Any) -> Any:
        return map_leaves(values, lambda v: v.clone() if isinstance(v, torch.Tensor) else v)

    # The module may have state, return that state, and write to its inputs.
    copy = copy_module(module)
    try:
        return [own(copy(**s) if isinstance(s, dict) else copy(*s)) for s in own(list(samples))]
    except Exception as error:
        raise InputError(f"the model fails on a sample: {error}") from error


def _data_of(settings: Settings) -> Data:
    return "generated data" if settings.generated else "samples"


def _as_samples(samples: Any) -> list[Any]:
    """Converts samples to a list of tuples and dicts. A tensor, tuple or dict is a single
    sample."""
    if isinstance(samples, torch.Tensor | np.ndarray | dict | tuple) and len(samples) > 0:
        samples = [samples]
    whole = [s if isinstance(s, tuple) or hasattr(s, "keys") else (s,) for s in samples]
    converted: list[Any] = map_leaves(
        whole, lambda v: torch.tensor(v) if isinstance(v, np.ndarray) else v
    )
    return converted


def _flat_inputs(model: Model, sample: Any) -> dict[str, Any]:
    if not isinstance(sample, dict):
        return model.name_inputs(*sample)
    nested = any(isinstance(value, dict | tuple | list) for value in sample.values())
    flat = {spec.name for spec in model.signature.inputs} >= set(sample)
    return model.name_inputs(**sample) if nested and not flat else sample


def _runner(model: Model) -> Run:
    def run(samples: Sequence[Any]) -> list[Any]:
        stream = model.stream()
        return [stream.infer(sample) for sample in samples]

    return run


def _speedup(original: Model, packed: Model, sample: dict[str, Any]) -> float:
    """Times the two models alternately for about a second, ignoring the first three calls of
    each."""
    times: list[list[float]] = [[], []]
    while len(times[0]) < 6 or (sum(times[0][3:]) < 0.5 and len(times[0]) < 100):
        for model, calls in zip((original, packed), times, strict=True):
            stream, start = model.stream(), time.perf_counter()
            stream.infer(sample)
            calls.append(time.perf_counter() - start)
    return statistics.median(times[0][3:]) / statistics.median(times[1][3:])


def _report(
    sites: list[Site], selection: Selection, float_layers: list[LayerReport], data: Data
) -> Report:
    layers = [
        float_report(site.name, site.weight, "to keep within max_error")
        if layer is None
        else site.report(layer)
        for site, layer in zip(sites, selection.layers, strict=True)
    ]
    report = Report((*layers, *float_layers), selection.calibrated, None)
    return (
        report
        if selection.loss is None
        else replace(report, measured_on=data, **vars(selection.loss))
    )

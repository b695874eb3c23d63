import jitney
import pytest
import torch
from corpus.reference import Original, assert_same
from torch import nn


class Exported:
    def __init__(self, source, path, *example, **options):
        self.source, self.path = source, path
        self.report = jitney.export_onnx(source, path, example or None, **options)
        self.original, self.model = Original(source), jitney.load(path)

    def agrees(self, *args, **kwargs):
        """Asserts that the export and the original agree. Both keep their state between calls."""
        actual = self.model(*args, **kwargs)
        assert_same(actual, self.original(*args, **kwargs))
        return actual


@pytest.fixture
def export(bare, tmp_path):
    """Saves a module with torch alone, and exports the file. A function is wrapped in a module,
    as its ``forward``."""

    def save_and_export(module, *example, **options):
        if not isinstance(module, nn.Module):
            module = type("Module", (nn.Module,), {"forward": module})()
        return Exported(bare(module), tmp_path / "model.onnx", *example, **options)

    return save_and_export


@pytest.fixture
def export_trace(export):
    """Exports the trace of a function."""

    def trace_and_export(function, *example, **options):
        module = type("Module", (nn.Module,), {"forward": lambda _, *xs: function(*xs)})()
        return export(torch.jit.trace(module, example, check_trace=False), *example, **options)

    return trace_and_export

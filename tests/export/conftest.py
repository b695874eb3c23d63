import jitney
import pytest
from jitney.comparison import difference


class Exported:
    def __init__(self, source, path, *example, **options):
        self.path = path
        self.report = jitney.export_onnx(source, path, example or None, **options)
        self.original, self.model = jitney.load(source), jitney.load(path)

    def agrees(self, *args, **kwargs):
        """Both keep their state from call to call."""
        actual, expected = self.model(*args, **kwargs), self.original(*args, **kwargs)
        assert difference(actual, expected) is None
        return actual


@pytest.fixture
def export(bare, tmp_path):
    """Saves a module with torch alone, and exports the file."""
    return lambda module, *example, **options: Exported(
        bare(module), tmp_path / "model.onnx", *example, **options
    )

from importlib.metadata import distribution

import hypothesis
import jitney
import pytest
import torch

hypothesis.settings.register_profile("jitney", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("jitney")


def pytest_addoption(parser):
    parser.addoption(
        "--operators-on", metavar="DEVICE", help="where tests/ops runs torch.ops.jitney"
    )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def bare(tmp_path):
    """Saves a module with torch alone, and gives the file's path."""

    def save(module, name="model.pt"):
        if not isinstance(module, torch.jit.ScriptModule):
            module = torch.jit.script(module)
        module.save(str(tmp_path / name))
        return tmp_path / name

    return save


@pytest.fixture
def loaded(bare):
    return lambda module: jitney.load(bare(module))


@pytest.fixture(scope="session")
def silero():
    """The stateful TorchScript file in the package silero-vad, which is not imported."""
    return distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit")

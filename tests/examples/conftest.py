import sys

import pytest
from support import ROOT, run


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo's folder and what it printed, after a short training."""
    out = tmp_path_factory.mktemp("demo")
    return out, run(
        sys.executable, ROOT / "examples/digit_reader/demo.py", "--out", out, "--epochs", 20
    )

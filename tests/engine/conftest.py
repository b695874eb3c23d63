import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def needs_avx2():
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("jitney leaves every model to torch on a processor without AVX2")

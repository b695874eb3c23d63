"""The C++ runtime with no Python in the process, on each file format."""

import subprocess

import jitney
import pytest
import torch
from support import ROOT, body_of, cmake_build, mlp, request


@pytest.fixture(scope="module")
def program(installation, tmp_path_factory):
    build = tmp_path_factory.mktemp("serve")
    cmake_build(ROOT / "examples/serve_cpp", build, installation.prefix)
    return build / "serve"


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["m.pt", "m.onnx", "m.pt2"])
def test_it_serves_with_no_python(name, installation, program, tmp_path):
    module, x, path = mlp().requires_grad_(False), torch.randn(5, 4), tmp_path / name
    if name == "m.pt2":
        exported = torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim("n")}])
        torch._inductor.aoti_compile_and_package(exported, package_path=str(path))
    else:
        (jitney.save if name == "m.pt" else jitney.export_onnx)(module, path, x)
    with subprocess.Popen(
        [program, path, "0"], stdout=subprocess.PIPE, text=True, env=installation.environment
    ) as process:
        try:
            port = int(process.stdout.readline().rpartition(":")[2])
            reply = request(port, "/v2/models/m/infer", body_of(input=x[:1]))[1]
            refusal = request(port, "/v2/models/m/infer", body_of(input=x[:, :3]))[1]
            assert request(port, "/v2/models/m/config")[1]["max_batch_size"] == 64
        finally:
            process.terminate()
        assert process.wait(60) == 0
    torch.testing.assert_close(torch.tensor(reply["outputs"][0]["data"]), module(x[0]))
    assert "dimension 1 must be 4" in refusal["error"]

"""Each refusal of a file. file_test.cpp changes files at random, under the sanitizers."""

import json

import jitney
import jitney_engine
import pytest
from jitney.compiling.container import write_container
from safetensors import safe_open
from support import ROOT

GOOD = ROOT / "tests/compatibility/version_1/signature.jitney"


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:60], "cut short"),
        (lambda data: data[:500], "cut short"),
        (lambda data: data[:-1], "cut short, or its checksum differs|offsets are wrong"),
        (lambda data: data + bytes(4), "checksum differs"),
        (lambda data: flipped(data, -90), "checksum differs"),
        (lambda data: flipped(data, 300), "checksum differs"),
        (lambda data: data.replace(b'"jitney":"1"', b'"jitney":"2"'), "newer .* upgrade"),
        (lambda data: b"\xff" * 8 + data[8:], "over the limit of 100 MB"),
    ],
)
def test_damage_is_named(change, message, tmp_path):
    (path := tmp_path / "m.jitney").write_bytes(change(GOOD.read_bytes()))
    for source in (path, path.read_bytes()):
        with pytest.raises(jitney_engine.LoadError, match=message):
            jitney_engine.load(source)
    with pytest.raises(jitney.LoadError, match=message):
        jitney.load(path)


def test_another_kind_of_file_is_named(tmp_path):
    for path, message in [
        (GOOD.with_suffix(".pt"), "not a .jitney file; make one with `jitney compile"),
        (tmp_path / "absent", "No such file"),
        (tmp_path, "not a file"),
    ]:
        with pytest.raises(jitney_engine.LoadError, match=message):
            jitney_engine.load(path)


def rewritten(folder, change):
    with safe_open(GOOD, "pt") as file:
        metadata, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    program = json.loads(metadata["program"])
    change(program, tensors)
    del metadata["jitney"], metadata["checksum"]
    write_container(folder / "m.jitney", metadata | {"program": json.dumps(program)}, tensors)
    return folder / "m.jitney"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p, _: p["body"]["ops"][0].update(op="aten::new"), "aten::new, which this engine"),
        (lambda p, _: p["body"]["ops"][0]["in"].append(10**6), "damaged"),
        (lambda p, _: p["body"]["ops"][0]["out"].insert(0, 0), "not numbered in order"),
        (lambda p, _: p["body"]["out"].clear(), "does not fit its signature"),
        (lambda _, tensors: tensors.pop("0"), "a tensor is missing"),
    ],
)
def test_a_wrong_program_with_a_right_checksum_is_refused(change, message, tmp_path):
    with pytest.raises(jitney_engine.LoadError, match=message):
        jitney_engine.load(rewritten(tmp_path, change))


def test_the_stored_check_notices_other_weights(tmp_path):
    model = jitney_engine.load(rewritten(tmp_path, lambda _, tensors: tensors["0"].mul_(1.1)))
    with pytest.raises(jitney_engine.Error, match="'output' differs from torch's"):
        model.check()

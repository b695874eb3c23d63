"""A version's life: found, loaded, checked, served, and retired or failed."""

import errno
import gc
import hashlib
import math
import os
import shutil
import sys
import threading
from pathlib import Path

import jitney
import numpy as np
import onnx
import pytest
import torch
from jitney.model.backends import exported
from jitney.serving import Repository
from onnx import helper, numpy_helper
from serving.repositories import ONES, factor, index, is_ready, put, put_onnx, served, settle
from support import Accumulator, Times, body_of, eventually, request, run

EXTERNAL = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}


def scaling(by):
    return f"(float[n,2] x) => (float[n,2] y) <float[2] w = {{{by},{by}}}> {{y = Mul(x, w)}}"


def test_an_older_version_serves_if_the_latest_is_broken(tmp_path, capfd):
    put(tmp_path / "m/1/model.pt", Times(1))
    put(tmp_path / "m/3/model.pt", Times(3))
    whole = (tmp_path / "m/3/model.pt").read_bytes()
    (tmp_path / "m/3/model.pt").write_bytes(whole[:-500])
    with served(tmp_path / "m") as (repository, server):
        assert (factor(server), is_ready(server)) == (1, True)
        assert "version 3 is not loaded" in capfd.readouterr().err
        (tmp_path / "m/3/model.pt").write_bytes(whole)
        settle(repository)
        (entry,) = request(server, "/v2/repository/index", b"")[1]
    assert (entry["version"], entry["sha256"]) == ("3", hashlib.sha256(whole).hexdigest())


def test_external_weights_are_owned_and_watched_under_any_name(tmp_path):
    put_onnx(tmp_path / "live/m.onnx", scaling(2), **EXTERNAL)
    put_onnx(tmp_path / "next/m.onnx", scaling(5), **EXTERNAL)
    with served(tmp_path / "live") as (repository, server):
        (tmp_path / "live/weights.bin").write_bytes(b"")
        assert factor(server) == 2
        settle(repository)
        assert (factor(server), bool(index(server)["m", "1"])) == (2, True)
        shutil.copyfile(tmp_path / "next/weights.bin", tmp_path / "live/weights.bin")
        settle(repository)
        assert factor(server) == 5
        (entry,) = request(server, "/v2/repository/index", b"")[1]
    sums = run("sha256sum", "m.onnx", "weights.bin", cwd=tmp_path / "live")
    assert entry["sha256"] == hashlib.sha256(sums.encode()).hexdigest()


@pytest.mark.parametrize("place", ["graph", "branch", "constant"])
def test_no_external_weight_stays_mapped(place, tmp_path):
    def value(name, kind=onnx.TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, kind, None)

    weight = numpy_helper.from_array(np.arange(9000, dtype="f"), "w")
    nodes, weights = [helper.make_node("Gather", ["w", "i"], ["z"])], [weight]
    if place == "constant":
        nodes, weights = [helper.make_node("Constant", [], ["w"], value=weight), *nodes], []
    if place == "branch":
        branch = helper.make_graph(nodes, "b", [], [value("z")], weights)
        nodes = [helper.make_node("If", ["on"], ["z"], then_branch=branch, else_branch=branch)]
        nodes[0].output[0], weights = "y", []
    inputs = [value("i", onnx.TensorProto.INT64), value("on", onnx.TensorProto.BOOL)]
    graph = helper.make_graph(nodes, "g", inputs, [value(nodes[-1].output[0])], weights)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
    onnx.save(model, tmp_path / "m.onnx", convert_attribute=True, **EXTERNAL)
    loaded = jitney.load(tmp_path / "m.onnx")
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    (tmp_path / "weights.bin").write_bytes(b"")
    assert loaded(np.int64([8999]), np.bool_(True)).item() == 8999


def test_changes_that_keep_size_and_time_are_noticed(tmp_path):
    for name, by in [("a", 2.0), ("b", 3.0), ("c", 4.0)]:
        put_onnx(tmp_path / f".{name}/model.onnx", scaling(by))
        os.utime(tmp_path / f".{name}/model.onnx", ns=(0, 0))
    (tmp_path / "m").mkdir()
    (tmp_path / "m/1").symlink_to(tmp_path / ".a")
    with served(tmp_path) as (repository, server):
        (tmp_path / "m/1").unlink()
        (tmp_path / "m/1").symlink_to(tmp_path / ".b")
        settle(repository)
        assert factor(server) == 3
        shutil.copy2(tmp_path / ".c/model.onnx", tmp_path / ".b/model.onnx")
        settle(repository)
        assert factor(server) == 4


def test_a_served_link_keeps_its_own_name(tmp_path):
    for number in (1, 2):
        put(tmp_path / f"e-{number}/1/model.pt", Times(number))
    (tmp_path / "e").symlink_to("e-1")
    with served(tmp_path / "e") as (repository, server):
        assert factor(server, "e") == 1
        (tmp_path / "e").unlink()
        (tmp_path / "e").symlink_to("e-2")
        settle(repository)
        assert (factor(server, "e"), index(server)) == (2, {("e", "1"): ""})


@pytest.mark.parametrize("example", [ONES, None], ids=["signature", "bare"])
def test_a_version_that_answers_only_nan_does_not_go_live(example, tmp_path, capfd):
    put(tmp_path / "m.pt", Times(2.0), example)
    with served(tmp_path) as (repository, server):
        assert factor(server) == 2
        put(tmp_path / "m.pt", Times(math.nan), example)
        settle(repository)
        assert (factor(server), "only NaN" in index(server)["m", "1"]) == (2, True)
        assert "signature has changed" not in capfd.readouterr().err
        put(tmp_path / "m.pt", Times(3.0), ONES.astype("d"))
        settle(repository)
        assert "warning the signature has changed" in capfd.readouterr().err


def test_models_outlive_their_root_but_not_their_deletion(tmp_path):
    put(tmp_path / "root/m.pt", Times(2))
    with served(tmp_path / "root") as (repository, server):
        (tmp_path / "root").rename(tmp_path / "away")
        repository.catch_up()
        repository.catch_up()
        assert (factor(server), is_ready(server), index(server)) == (2, True, {("m", "1"): ""})
        (tmp_path / "root").mkdir()
        repository.catch_up()
        assert (index(server), is_ready(server)) == ({}, False)


def test_an_unreadable_folder_is_listed_and_stops_nothing(tmp_path, monkeypatch):
    def refusing(call):
        def guarded(path, *more, **options):
            if "lost+found" in str(path):
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return call(path, *more, **options)

        return guarded

    put(tmp_path / "m.pt", Times(2))
    (tmp_path / "lost+found").mkdir(0)
    # Root may read any folder, so the refusal is simulated as well.
    monkeypatch.setattr(Path, "iterdir", refusing(Path.iterdir))
    monkeypatch.setattr(os, "access", lambda path, _: "lost+found" not in str(path))
    with served(tmp_path) as (repository, server):
        assert "Permission denied" in index(server)["lost+found", None]
        put(tmp_path / "m.pt", Times(3))
        settle(repository)
        assert (factor(server), is_ready(server)) == (3, True)


def test_a_load_that_lacked_descriptors_is_tried_again(tmp_path):
    failures = []

    def load(path, **settings):
        if failures:
            raise failures.pop()
        return jitney.load(path, **settings)

    put(tmp_path / "m.pt", Times(2))
    with served(tmp_path, load=load) as (repository, server):
        failures += [OSError(errno.EMFILE, "Too many open files")] * 4
        put(tmp_path / "m.pt", Times(3))
        for _ in range(40):
            repository.refresh()
        assert (factor(server), index(server)) == (3, {("m", "1"): ""})


def test_a_second_file_with_the_same_name_is_reported_and_takes_nothing_over(tmp_path):
    put(tmp_path / "m.pt", Times(2))
    with served(tmp_path) as (repository, server):
        put_onnx(tmp_path / "m.onnx", scaling(5))
        settle(repository)
        assert (factor(server), "'m.onnx' is ignored" in index(server)["m", "1"]) == (2, True)
        (tmp_path / "m.pt").unlink()
        settle(repository)
        assert (factor(server), index(server)) == (5, {("m", "1"): ""})


@pytest.mark.parametrize("strict", [True, False])
def test_only_a_failure_at_the_start_turns_readiness_off(strict, tmp_path):
    put(tmp_path / "m.pt", Times(2))
    (tmp_path / "broken.pt").write_text("no model")
    (tmp_path / "checkpoint.pth").write_text("no model")
    with served(tmp_path, strict_readiness=strict) as (repository, server):
        assert (is_ready(server), request(server, "/v2/models/m/ready")[0]) == (not strict, 200)
        put(tmp_path / "broken.pt", Times(3))
        (tmp_path / "m.pt").write_text("no model")
        (tmp_path / "new.pt").write_text("no model")
        settle(repository)
        assert is_ready(server)


def test_the_server_is_live_while_its_models_load(tmp_path):
    def load(path, **settings):
        may_load.wait(60)
        return jitney.load(path, **settings)

    may_load = threading.Event()
    put(tmp_path / "m.pt", Times(2))
    with served(tmp_path, load=load, load_now=False) as (repository, server):
        loading = threading.Thread(target=repository.load_all)
        loading.start()
        assert (request(server, "/v2/health/live")[0], is_ready(server)) == (200, False)
        assert request(server, "/v2/repository/index", b"")[1][0]["state"] == "LOADING"
        assert request(server, "/v2/models/m/infer", b"{}")[0] == 503
        may_load.set()
        loading.join()
        assert (factor(server), is_ready(server)) == (2, True)


def test_a_sequence_belongs_to_the_version_that_began_it(tmp_path):
    def add(route="m", **parameters):
        body = body_of({"sequence_id": 1} | parameters, x=ONES[0])
        reply = request(server, f"/v2/models/{route}/infer", body)[1]
        return reply.get("error") or (reply["model_version"], reply["outputs"][0]["data"][0])

    module = Accumulator()
    put(tmp_path / "m/1/model.pt", module, ONES[0])
    (tmp_path / "m/config.pbtxt").write_text("version_policy { all {} }")
    with served(tmp_path) as (repository, server):
        assert add(sequence_start=True) == ("1", 1)
        module.total += 100
        put(tmp_path / "m/2/model.pt", module, ONES[0])
        settle(repository)
        assert add() == ("1", 2)
        assert "has not begun on version 2" in add("m/versions/2")
        assert add("m/versions/2", sequence_start=True) == ("2", 101)
        assert [add("m/versions/1"), add("m/versions/2")] == [("1", 3), ("2", 102)]


def test_a_retired_model_is_freed(tmp_path):
    def programs():
        gc.collect()
        return sum(type(x).__module__ == exported.__name__ for x in gc.get_objects())

    def as_saved(*args, **options):
        return jitney.load(*args, **options | {"optimize": False})

    torch.export.save(torch.export.export(Times(2), (torch.ones(1, 2),)), tmp_path / "m.pt2")
    before = programs()  # Python runs this format as it is, so it can see the model's end.
    with served(tmp_path / "m.pt2", allow_control=True, load=as_saved) as (_, server):
        assert (factor(server), programs() > before) == (2, True)
        request(server, "/v2/repository/models/m/unload", b"")
        eventually(lambda: programs() <= before)


def test_many_onnx_models_share_their_threads(tmp_path):
    put_onnx(tmp_path / "m.onnx", scaling(2))
    first = jitney.load(tmp_path / "m.onnx", threads=2)
    before = len([*Path("/proc/self/task").iterdir()])
    models = [first, *(jitney.load(tmp_path / "m.onnx", threads=2) for _ in range(200))]
    assert len([*Path("/proc/self/task").iterdir()]) - before <= max(8, 2 * jitney.thread_budget())
    assert models[-1](ONES).tolist() == [[2, 2]]


def test_python_exits_cleanly_in_the_middle_of_a_reload(tmp_path):
    put(tmp_path / "m.pt", torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(100))))
    program = f"""
import os, threading, jitney
loads = threading.Semaphore(0)
def load(path, **settings):
    loads.release()
    return jitney.load(path, **settings)
jitney.serving.Repository([{str(tmp_path)!r}], load=load).watch(0.01)
os.utime({str(tmp_path / "m.pt")!r})
assert loads.acquire(timeout=60) and loads.acquire(timeout=60)
"""
    run(sys.executable, "-c", program)


def test_a_folder_with_no_good_model_is_refused(tmp_path):
    (tmp_path / "m.pt").write_text("no model")
    with pytest.raises(jitney.LoadError, match="there is no model to serve"):
        Repository([tmp_path])

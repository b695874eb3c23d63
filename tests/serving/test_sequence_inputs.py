"""Control inputs and implicit state, from a Triton config's sequence_batching."""

import queue
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.grpc
from serving.python_models import ask, put_config, put_ensemble, put_python, tensors
from serving.repositories import index, put, put_onnx, served, settle
from support import eventually

X_TO_Y = (
    "max_batch_size: 2\n" + tensors("input", "x", dims="[1]") + tensors("output", "y", dims="[1]")
)


def control(name, kind, values="fp32_false_true: [0, 1]"):
    return (
        f'control_input {{ name: "{name}" control {{ kind: CONTROL_SEQUENCE_{kind} {values} }} }}'
    )


def state(source, target, dims="[1]", more=""):
    names = f'input_name: "{source}" output_name: "{target}"'
    return f"state {{ {names} data_type: TYPE_FP32 dims: {dims} {more} }}"


def send(server, sequence, value, start=False, end=False, model="m", name="x"):
    flags = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}
    reply = ask(server, model, flags, **{name: [[value]]})
    return next(iter(reply.values()))[0] if isinstance(reply, dict) else reply


class Summing(torch.nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.factor = factor

    def forward(self, x, total, start, end, name):
        total = torch.where(start == 7, x, total + self.factor * x)
        return total + end * name, total


def put_summing(folder, factor=1.0, version=1):
    one = torch.ones(1, 1)
    put(
        folder / f"{version}/model.pt",
        Summing(factor),
        (one, one, one.int(), one.bool(), one.long()),
    )
    batching = [
        state("total__1", "total_out__1"),
        control("start__2", "START", "int32_false_true: [5, 7]"),
        control("end__3", "END", "bool_false_true: [false, true]"),
        control("name__4", "CORRID", "data_type: TYPE_INT64"),
    ]
    head = X_TO_Y.replace('"x"', '"x__0"').replace('"y"', '"y__0"')
    put_config(folder, f"{head} sequence_batching {{ {' '.join(batching)} }}")


def test_each_sequence_gets_its_own_state_and_controls(tmp_path):
    def run(sequence):
        values = random.Random(sequence).choices(range(100), k=20)
        totals = [
            send(server, sequence, value, i == 0, i == 19, name="x__0")
            for i, value in enumerate(values)
        ]
        assert totals == [*np.cumsum(values)[:-1], sum(values) + sequence]

    put_summing(tmp_path / "m")
    with served(tmp_path) as (_, server), ThreadPoolExecutor(8) as pool:
        list(pool.map(run, range(1, 17)))
        assert "has not begun" in send(server, 1, 0, name="x__0")[1]
        assert "takes only sequences" in ask(server, "m", x__0=[[1]])[1]
        assert "as a number" in send(server, "abc", 0, True, name="x__0")[1]
        assert "no input 'total__1'" in send(server, 1, 0, True, name="total__1")[1]


def test_a_sequence_keeps_its_weights_through_a_reload(tmp_path):
    put_summing(tmp_path / "m")
    with served(tmp_path) as (repository, server):
        assert send(server, 1, 10, True, name="x__0") == 10
        put_summing(tmp_path / "m", 100.0, version=2)
        settle(repository)
        assert send(server, 2, 10, True, name="x__0") == 10
        assert [send(server, sequence, 1, name="x__0") for sequence in (1, 2)] == [11, 110]
        assert "on this version" in send(server, 1, 1, model="m/versions/2", name="x__0")[1]


def test_a_state_begins_from_a_file_and_grows(tmp_path):
    put_onnx(
        tmp_path / "m/1/model.onnx",
        "(float[N, 1] x, float[N, K] past) => (float[N, 1] y, float[N, L] all) "
        "{ y = Identity(x) all = Concat<axis = 1>(past, x) }",
    )
    initial = 'initial_state { data_type: TYPE_FP32 dims: [2] data_file: "first" }'
    growing = state("past", "all", "[-1]", initial)
    config = f"{X_TO_Y}{tensors('output', 'all')} sequence_batching {{ {growing} }}"
    put_config(tmp_path / "m", config)
    (tmp_path / "m/initial_state").mkdir()
    np.array([8, 9], "f").tofile(tmp_path / "m/initial_state/first")
    with served(tmp_path) as (repository, server):
        send(server, "a", 1, True)
        assert ask(server, "m", {"sequence_id": "a"}, x=[[2]])["all"] == [8, 9, 1, 2]
        (tmp_path / "m/initial_state/first").write_bytes(b"short")
        settle(repository)
        assert "with exactly 8 bytes" in index(server)["m", "1"]


BY_SLOT = """
def initialize(self, args):
    self.totals = [0, 0]

def execute(self, requests):
    for slot, r in enumerate(requests):
        if read(r).item() < 0:
            os._exit(1)
        if read(r, "ready").item():
            self.totals[slot] = self.totals[slot] * (1 - read(r, "start")) + read(r)
    return [reply(y=self.totals[slot]) for slot in range(len(requests))]
"""


def put_by_slot(folder, idle=60_000_000):
    controls = control("start", "START") + control("ready", "READY")
    batching = f"sequence_batching {{ max_sequence_idle_microseconds: {idle} {controls} }}"
    put_python(folder, BY_SLOT, f"{X_TO_Y} instance_group {{ count: 2 }} {batching}")


def test_a_python_models_sequence_keeps_its_instance_and_slot(tmp_path):
    put_by_slot(tmp_path / "m")
    with served(tmp_path, allow_native_code=True) as (_, server), ThreadPoolExecutor(1) as pool:
        for sequence in (1, 2, 3, 4):
            send(server, sequence, 10 * sequence, True)
        waiting = pool.submit(send, server, 5, 50, True)
        assert [send(server, sequence, 1) for sequence in (4, 3, 2, 1)] == [41, 31, 21, 11]
        assert not waiting.done()
        assert send(server, 2, 1, end=True) == 22
        assert waiting.result() == 50
        assert send(server, 1, -1)[0] == 500
        assert "state was lost" in send(server, 3, 1)[1]
        assert "has not begun" in send(server, 1, 1)[1]
        assert [send(server, sequence, 1) for sequence in (4, 5)] == [42, 51]


def test_an_idle_sequence_gives_its_slot_up(tmp_path):
    put_by_slot(tmp_path / "m", idle=200_000)
    with served(tmp_path, allow_native_code=True) as (_, server):
        assert [send(server, sequence, 1, True) for sequence in range(1, 7)] == [1] * 6
        assert "idle for over 0.2 s" in send(server, 1, 1)[1]


def test_a_streams_steps_stay_in_order_through_an_ensemble(tmp_path):
    put_summing(tmp_path / "sum")
    put_python(
        tmp_path / "dawdle",
        """
        def execute(self, requests):
            time.sleep(0.02 * (read(requests[0]).item() % 2))
            return [reply(y=read(requests[0]))]
        """,
        X_TO_Y + "instance_group { count: 2 }",
    )
    steps = ("dawdle", {"x": "x"}, {"y": "b"}), ("sum", {"x__0": "b"}, {"y__0": "y"})
    put_ensemble(tmp_path / "m", X_TO_Y, *steps)
    results = queue.Queue()
    with (
        served(tmp_path, allow_native_code=True, grpc_port=0) as (_, server),
        tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client,
    ):
        client.start_stream(lambda result, error: results.put(error or result.as_numpy("y").item()))
        for value in range(1, 11):
            x = tritonclient.grpc.InferInput("x", [1, 1], "FP32")
            x.set_data_from_numpy(np.full((1, 1), value, "f"))
            client.async_stream_infer("m", [x], sequence_id=1, sequence_start=value == 1)
        eventually(lambda: results.qsize() == 10)
    assert list(results.queue) == list(np.cumsum(range(1, 11)))


@pytest.mark.parametrize(
    ("batching", "reason"),
    [
        (control("s", "START", ""), "needs two values"),
        (control("s", "CORRID", "data_type: TYPE_FP32"), "needs a data_type"),
        (control("x", "START"), "'x' twice"),
        (
            state("s", "t", "[2]", "initial_state { data_type: TYPE_FP32 dims: [3] }"),
            "dims that fit",
        ),
        (state("s", "t").replace("FP32", "STRING"), "does not support text"),
    ],
)
def test_a_wrong_config_is_refused_with_the_reason(batching, reason, tmp_path):
    put_python(tmp_path / "m", BY_SLOT, f"{X_TO_Y} sequence_batching {{ {batching} }}")
    with served(tmp_path, allow_native_code=True, allow_control=True) as (_, server):
        assert reason in index(server)["m", None]

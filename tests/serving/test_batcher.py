import asyncio

import jitney
import pytest
import torch
from support import Accumulator, eventually, mlp
from torch import Tensor, nn


def row(*values):
    return torch.tensor([values])


def test_an_idle_worker_takes_all_that_fit_together_and_a_bad_request_fails_alone(gated, gate):
    with jitney.Batcher(gated, max_batch_size=4, workers=1) as batcher:
        gate.hold(lambda: batcher.submit(row(0)))
        inputs = [row(1, 2), row(3), torch.tensor([[1, 1], [2, 2]]), row(4, 4), row(5, 5), row(6)]
        futures = [batcher.submit(x) for x in inputs]
        mixed = [batcher.submit(x) for x in (row(1, 1, 1), row(1, 77, 1), row(2, 2, 2))]
        gate.shut = False
        for future, x in zip(futures, inputs, strict=True):
            assert torch.equal(future.result(), gated(x))
        assert [mixed[0].result().item(), mixed[2].result().item()] == [6, 12]
        with pytest.raises(jitney.InputError, match="out of range"):
            mixed[1].result()
    shapes = [list(x.shape) for x in gate.calls]
    assert {(4, 2), (2, 1), (1, 2), (3, 3)} <= set(map(tuple, shapes))
    assert futures[0].result().untyped_storage().nbytes() == 4


def test_the_queue_is_bounded_and_stale_requests_never_run(gated, gate):
    with jitney.Batcher(gated, workers=1, max_queue_requests=3) as batcher:
        gate.hold(lambda: batcher.submit(row(0)))
        cancelled, kept = batcher.submit(row(7)), batcher.submit(row(1))
        expired = batcher.infer({"x": row(8)}, timeout=0.5)
        with pytest.raises(jitney.Overloaded, match="queue is full"):
            batcher.submit(row(2))
        cancelled.cancel()
        with pytest.raises(jitney.Overloaded, match="timeout passed"):
            expired.result()
        others = [batcher.submit(row(2)), batcher.submit(row(3))]
        gate.shut = False
    assert [future.result().item() for future in (kept, *others)] == [2, 4, 6]
    assert torch.cat(gate.calls).flatten().tolist() == [0, 1, 2, 3]
    with pytest.raises(jitney.Overloaded, match="shutting down"):
        batcher.submit(row(1))


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Rescaled(nn.Module):
    def forward(self, x):
        return x / 255 if x.max() > 1e9 else x


class Capped(nn.Module):
    def forward(self, x):
        return x / x.max().clamp(min=100)


class Large(nn.Module):
    def forward(self, x):
        return x + 1 if x.size(0) > 16 else x


class Total(nn.Module):
    def forward(self, x):
        return x, x.sum()


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (Centred(), "depends on the others"),
        (Rescaled(), "branch on its inputs' values, at aten::Bool"),
        (Capped(), "depends on the others"),
        (Large(), "depends on the others"),
        (Total(), "do not all have a row"),
        (Accumulator(), "has state"),
    ],
)
def test_what_batching_could_change_is_not_batched(module, reason, saved):
    with jitney.Batcher(saved(module, torch.rand(2))) as batcher:
        assert not batcher.batches
        assert reason in batcher.reason


@pytest.mark.parametrize("format", ["script", "trace", "onnx", "pt2"])
def test_every_backend_batches(format, tmp_path):
    class Shaped(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def forward(self, x):
            return {"y": self.layers(x.view(x.size(0) * 2, -1)).view(x.size(0), -1)}

    module, path, x = Shaped(), tmp_path / "m", torch.randn(50, 1, 8)
    if format == "onnx":
        jitney.export_onnx(module, path, x[0])
    elif format == "pt2":
        shapes = [{0: torch.export.Dim("rows")}]
        with path.open("wb") as file:
            torch.export.save(torch.export.export(module, (x[:2, 0],), dynamic_shapes=shapes), file)
    else:
        traced = torch.jit.trace(module, x[0], strict=False)
        jitney.save(traced if format == "trace" else module, path, x[0])

    async def all_at_once(batcher):
        return await asyncio.gather(*map(batcher.run, x))

    with jitney.Batcher(jitney.load(path)) as batcher:
        assert batcher.batches, batcher.reason
        answers = asyncio.run(all_at_once(batcher))
    torch.testing.assert_close(torch.cat([a["y"] for a in answers]), module(x[:, 0])["y"])


def test_a_branch_on_data_in_onnx_is_found_and_a_bare_file_can_be_forced(tmp_path, loaded):
    jitney.export_onnx(Rescaled(), tmp_path / "m.onnx", torch.rand(2))
    assert "onnx::If" in jitney.Batcher(jitney.load(tmp_path / "m.onnx")).reason
    assert "shape of 'input' is not known" in jitney.Batcher(loaded(mlp())).reason
    assert jitney.Batcher(loaded(mlp()), batching=True).batches


def test_requests_with_other_scalars_do_not_share_a_batch(saved, gate):
    class Scaled(nn.Module):
        def forward(self, x: Tensor, by: float):
            return torch.ops.serving_test.gate(x) * by

    with jitney.Batcher(saved(Scaled(), torch.ones(1), 1.0), workers=1) as batcher:
        gate.hold(lambda: batcher.submit(torch.ones(1), 0.0))
        futures = [batcher.submit(torch.ones(1), by) for by in (2.0, 3.0, 2.0)]
        gate.shut = False
    assert [future.result().item() for future in futures] == [2, 3, 2]
    assert list(map(len, gate.calls)) == [1, 2, 1]


def test_interleaved_sequences_give_exactly_their_solo_answers(silero):
    model, sounds = jitney.load(silero), torch.randn(12, 5, 1, 512) / 5
    with jitney.Batcher(model) as batcher:
        futures = [
            [
                batcher.infer({"x": x, "sr": 16000}, sequence=i, start=t == 0)
                for i, x in enumerate(step)
            ]
            for t, step in enumerate(sounds)
        ]
    for index in range(5):
        stream = model.stream()
        for step, answers in zip(sounds, futures, strict=True):
            assert torch.equal(answers[index].result()["output"], stream(step[index], 16000))


def test_sequences_are_bounded_and_expire(saved):
    x, model = {"x": torch.ones(2)}, saved(Accumulator(), torch.ones(2))
    with jitney.Batcher(model, max_sequences=1) as batcher:
        batcher.infer(x, sequence="a", start=True)
        with pytest.raises(jitney.Overloaded, match="1 sequences are open"):
            batcher.infer(x, sequence="b", start=True)
        assert batcher.infer(x, sequence="a", end=True).result()["output"][0] == 2
        with pytest.raises(jitney.InputError, match="'a' has not begun, has ended"):
            batcher.infer(x, sequence="a")
    with jitney.Batcher(model, max_sequences=1, sequence_idle=0.05) as batcher:
        batcher.infer(x, sequence="a", start=True).result()

        def makes_room():
            try:
                return batcher.infer(x, sequence="b", start=True)
            except jitney.Overloaded:
                return None

        eventually(makes_room)
        with pytest.raises(jitney.InputError, match="lost its state"):
            batcher.infer(x, sequence="a")


def test_a_callback_may_close_its_batcher(gated, gate):
    batcher = jitney.Batcher(gated)
    future = gate.hold(lambda: batcher.submit(row(1)))
    future.add_done_callback(lambda _: batcher.close())
    gate.shut = False

    def closed():
        try:
            batcher.submit(row(1)).result()
        except jitney.Overloaded:
            return True
        return False

    eventually(closed)


def test_a_model_whose_custom_operator_takes_a_buffer_loads_with_its_example(saved):
    class Offset(nn.Module):
        def __init__(self):
            super().__init__()
            self.offset = nn.Buffer(torch.ones(2))

        def forward(self, x):
            return x + torch.ops.serving_test.gate(self.offset)

    with jitney.Batcher(saved(Offset(), torch.zeros(3, 2))) as batcher:
        assert batcher.submit(row(1.0, 2.0)).result().tolist() == [[2, 3]]

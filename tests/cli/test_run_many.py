import csv
import gc
import json
import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import jitney
import numpy as np
import pytest
import torch
from jitney.serving.pipelining import infer_each
from jitney_cli.readers import read_file
from support import Identity, Times, command, mlp
from torch import Tensor, nn

LABELS = ["=cmd()", "café", "dog"]


def table(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture
def photos():
    """Writes photos/ and its classifier. Returns torch's probabilities for each file."""
    module = nn.Sequential(nn.Conv2d(3, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    jitney.save(module, "net.pt", torch.ones(1, 3, 8, 8))
    jitney.prepare("net.pt", "m.pt", std=[0.1], labels=LABELS, softmax=True)
    Path("photos/more/.cache").mkdir(parents=True)
    chance, expected = np.random.default_rng(0), {}
    for index, name in enumerate(["=1+1.png", "a.PNG", "b.png", "more/c.png", "é.png"]):
        pixels = (chance.random((8 + index % 2, 8, 3)) * chance.random(3) * 255).astype(np.uint8)
        Path("photos", name).write_bytes(cv2.imencode(".png", pixels[..., ::-1])[1])
        scores = module(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 25.5)
        expected[f"photos/{name}"] = scores.softmax(1)[0].detach().numpy()
    for hidden in (".DS_Store", "Thumbs.db", "more/.cache/x.png"):
        Path("photos", hidden).write_bytes(b"not a picture")
    Path("photos/more/circle").symlink_to("..")
    return expected


def test_each_format_has_torchs_answer_for_each_file(photos):
    for name in ("out.csv", "out.jsonl", "out.npz"):
        result = command("run", "m.pt", "--input", "photos", "--output", name, "--top", 2)
        assert (result.exit_code, result.stdout) == (0, "")
    arrays = np.load("out.npz")
    assert arrays["name"].tolist() == list(photos)
    assert arrays["output.labels"].tolist() == LABELS
    np.testing.assert_allclose(arrays["output"], list(photos.values()), rtol=1e-4)
    for cells, line, (name, right) in zip(
        table("out.csv"), json_lines("out.jsonl"), photos.items(), strict=True
    ):
        best = np.argsort(-right)[:2]
        assert list(cells) == ["name", "label_1", "score_1", "label_2", "score_2"]
        assert (cells["name"], line["name"]) == (name, name)
        assert line["labels"] == [LABELS[index] for index in best]
        assert cells["label_1"] == LABELS[best[0]].replace("=", "'=")
        for scores in (line["scores"], [float(cells["score_1"]), float(cells["score_2"])]):
            np.testing.assert_allclose(scores, right[best], rtol=1e-4)


def test_a_pattern_and_every_score(photos):
    Path("photos/more/circle").unlink()
    command("run", "m.pt", "--input", "photos/**/[bc].png", "--output", "out.csv", "--top", 0)
    rows = table("out.csv")
    assert [row["name"] for row in rows] == ["photos/b.png", "photos/more/c.png"]
    assert float(rows[1]["output[dog]"]) == pytest.approx(photos["photos/more/c.png"][2], rel=1e-4)
    printed = command("run", "m.pt", "--input", "photos/b*", "--top", 1).stdout
    assert printed.startswith(f"photos/b.png: {LABELS[photos['photos/b.png'].argmax()]} (")


def test_bad_files_are_reported_and_the_others_written(photos):
    Path("photos/cut\x1b.png").write_bytes(Path("photos/b.png").read_bytes()[:60])
    Path("photos/dangling.png").symlink_to("absent")
    os.mkfifo("photos/pipe")
    cv2.imwrite("photos/tiny.png", np.zeros((1, 1, 3), np.uint8))
    Path(os.fsdecode(b"photos/\xff.png")).write_bytes(Path("photos/b.png").read_bytes())
    for _ in range(2):  # The second run must not take the first's table for a photograph.
        result = command("run", "m.pt", "--input", "photos/", "--output", "photos/out.csv")
        assert result.exit_code == 1
        assert "4 of 10 inputs failed" in result.stderr
    for name in ("cut\\x1b.png", "dangling.png", "pipe", "tiny.png"):
        assert f"Skipped photos/{name}: " in result.stderr
    assert [row["name"] for row in table("photos/out.csv")] == [*photos, "photos/\\udcff.png"]


def test_nothing_is_replaced_when_every_file_fails_or_the_target_is_an_input():
    jitney.save(mlp(), "m.pt", torch.ones(1, 4))
    Path("data").mkdir()
    np.savez("data/x.npz", np.ones((1, 5), "f"))
    Path("out.csv").write_text("old")
    result = command("run", "m.pt", "--input", "data", "--output", "out.csv")
    assert "every input failed" in result.stderr
    assert (result.exit_code, Path("out.csv").read_text()) == (1, "old")
    assert "being read" in command("run", "m.pt", "--input=data", "--output=data/x.npz").stderr
    assert "there is no file in 'd*/*.jpg'" in command("run", "m.pt", "--input=d*/*.jpg").stderr
    assert ".tsv, .jsonl" in command("run", "m.pt", "--input=data", "--output=o.npy").stderr


class Scaled(nn.Module):
    def forward(self, x: Tensor, scale: float):
        return x * scale


def test_arrays_get_a_batch_axis_and_share_the_other_inputs():
    jitney.save(Scaled(), "m.pt", (torch.ones(2, 3), 1.0))
    Path("data").mkdir()
    rows = np.random.default_rng(0).normal(size=(700, 3))
    for index, row in enumerate(rows):
        np.save(f"data/{index:03}.npy", row)
    Path("data/005.npy").chmod(0o600)
    result = command("run", "m.pt", "--input=data", "--input=3", "--output=out.npz")
    assert result.exit_code == 0, result.output
    np.testing.assert_allclose(np.load("out.npz")["output"], rows * 3, rtol=1e-6)
    assert stat.S_IMODE(Path("out.npz").stat().st_mode) == 0o600


class Positive(nn.Module):
    def forward(self, x: Tensor):
        return x[x > 0]


def test_only_json_lines_take_outputs_of_different_shapes(bare):
    Path("data").mkdir()
    for name, values in {"a": [1, -1], "b": [2, 3]}.items():
        Path(f"data/{name}.json").write_text(json.dumps(values))
    assert command("run", bare(Positive()), "--input=data", "--output=o.jsonl").exit_code == 0
    assert [line["outputs"]["output"] for line in json_lines("o.jsonl")] == [[1], [2, 3]]
    result = command("run", "model.pt", "--input=data", "--output=o.csv")
    assert (result.exit_code, "write a .jsonl file" in result.stderr) == (1, True)


class Shouting(nn.Module):
    def forward(self, text: str):
        return text.upper(), len(text)


def test_a_file_of_texts(bare):
    Path("t.txt").write_bytes('\ufeff=a1\r\n\r\n  b, "c"\r\n007'.encode())
    for name in ("o.csv", "o.npz"):
        assert command("run", bare(Shouting()), "--input=t.txt", "--output", name).exit_code == 0
    assert [list(row.values()) for row in table("o.csv")] == [
        ["t.txt:1", "'=a1", "'=A1", "3"],
        ["t.txt:3", '  b, "c"', '  B, "C"', "8"],
        ["t.txt:4", "'007", "'007", "3"],
    ]
    assert np.load("o.npz")["output_0"].tolist() == ["=A1", '  B, "C"', "007"]
    for encoding in ("utf-16", "utf-16-le", "latin-1"):
        Path("t.txt").write_text("café", encoding)
        assert "save it as UTF-8" in command("run", "model.pt", "--input=t.txt").stderr


@pytest.mark.parametrize(("width", "most"), [(4, 280), (4 << 20, 20)])
def test_reading_stays_a_bounded_way_ahead(width, most, bare):
    model, read = jitney.load(bare(Identity())), []

    def sample(number):
        read.append(number)
        return {"x": torch.full((1, width), float(number))}

    for number, outputs in infer_each(model, range(2 * most), sample):
        assert outputs["output"][0, 0] == number
        assert len(read) - number <= most
    assert len(read) == 2 * most


class Named(nn.Module):
    def forward(self, x: Tensor):
        return {"ids": x.argmax(1), "logits": x * 2}


class Paired(nn.Module):
    def forward(self, x: Tensor):
        return x.argmax(1), x * 2, "text"


class Listed(nn.Module):
    def forward(self, x: Tensor):
        return [x.sum(), x * 2]


@pytest.mark.parametrize(
    ("kind", "key"), [(lambda: Times(2), ...), (Named, "logits"), (Paired, 1), (Listed, 1)]
)
def test_softmax_is_stored_in_the_graph(kind, key, bare):
    result = command("prepare", bare(kind()), "p.pt", "--softmax", "--input=float32:batch,3")
    assert result.exit_code == 0, result.stderr
    x = torch.randn(5, 3)
    torch.testing.assert_close(torch.jit.load("p.pt")(x)[key], (x * 2).softmax(1))
    assert "probabilities already" in command("prepare", "p.pt", "q.pt", "--softmax").stderr


def test_softmax_needs_class_scores(bare):
    for dims in ("batch,1", "batch,3,4,4"):
        result = command("prepare", bare(Times(2)), "p.pt", "--softmax", f"--input=float32:{dims}")
        assert "two classes or more" in result.stderr


def test_arrays_are_read_while_the_collector_switches_threads():
    np.save("x.npy", np.ones(3))
    threshold = gc.get_threshold()
    gc.callbacks.append(lambda *_: time.sleep(0))
    gc.set_threshold(5, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(4) as pool:
            arrays = list(pool.map(read_file, [Path("x.npy")] * 200))
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.pop()
    assert np.sum(arrays) == 600

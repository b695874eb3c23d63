"""Files as earlier releases wrote them. Add one when a format changes, and never rewrite any.

Each holds nn.Sequential(Conv2d(2, 4, 3), ReLU(), Flatten(), Linear(36, 3)). answers.npz has an
input, and under each file's name what it gave when it was saved. control.jitney (state, branches
and loops), layers.jitney and operators.jitney hold other models, with their own inputs and answers.
"""

import warnings
from pathlib import Path

import jitney
import jitney_engine
import numpy as np
import pytest
import torch

FOLDER = Path(__file__).with_name("version_1")
ANSWERS = np.load(FOLDER / "answers.npz")
NAMES = ["signature.pt", "exported.onnx", "optimized", "split", "static.pt"]
NAMES += [f"packed_{bits}.pt" for bits in ["ternary", *range(2, 9)]]


@pytest.mark.parametrize("name", NAMES)
def test_it_opens_whole_and_gives_the_same_answer(name):
    with warnings.catch_warnings(action="error", category=jitney.ModelWarning):
        model = jitney.load(FOLDER / name)
    np.testing.assert_allclose(model(ANSWERS["input"]), ANSWERS[name], rtol=1e-5, atol=1e-6)
    assert str(model.signature) == "(input: float32[batch, 2, 5, 5]) -> (output: float32[batch, 3])"
    assert torch.equal(model.example["input"], torch.from_numpy(ANSWERS["input"][:1]))


@pytest.mark.parametrize("name", ["signature", "packed_4", "static"])
def test_a_compiled_file_gives_the_answer_of_its_original(name):
    path = FOLDER / f"{name}.jitney"
    for model in (jitney.load(path), jitney_engine.load(path)):
        expected = ANSWERS[f"{name}.pt"]
        np.testing.assert_allclose(model(ANSWERS["input"]), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["control", "layers", "operators"])
def test_other_compiled_models_give_the_answers_that_torch_gave(name):
    jitney_engine.load(FOLDER / f"{name}.jitney").check()


def test_an_optimized_folder_keeps_its_winner_and_its_original():
    assert jitney.load(FOLDER / "optimized").info.format == "onnx"
    original = jitney.load(FOLDER / "optimized", optimize=False)
    assert original.info.format == "torchscript"
    np.testing.assert_allclose(original(ANSWERS["input"]), ANSWERS["optimized"], atol=1e-6)

"""`jitney prepare`, and photographs as requests."""

import io
import json

import jitney
import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image
from support import JITNEY, Identity, mlp, request, run
from torch import nn

PHOTO = Image.fromarray(skimage.data.chelsea())
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
INFER = "/v2/models/m/infer"


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def test_the_preprocessing_is_the_usual_one(bare, tmp_path):
    jitney.prepare(
        bare(Identity()), tmp_path / "m.pt", resize=64, crop=56, mean=list(MEAN), std=list(STD)
    )
    model = jitney.load(tmp_path / "m.pt")
    assert str(model.signature.inputs[0]) == "image: uint8[batch, 3, image_dim2, image_dim3]"
    actual = model(np.asarray(PHOTO).transpose(2, 0, 1)[None])[0].permute(1, 2, 0)
    expected = np.asarray(PHOTO.resize((96, 64), Image.BILINEAR).crop((20, 4, 76, 60))) / 255
    np.testing.assert_allclose(actual.numpy() * STD + MEAN, expected, atol=1.1 / 255)


def test_a_prepared_classifier_takes_photographs_and_names_classes(bare, tmp_path):
    brightest = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    (tmp_path / "photo.jpg").write_bytes(encoded(PHOTO, "JPEG"))
    steps = "--resize", 32, "--crop", 28, "--mean", "0.5", "--labels", tmp_path / "labels.txt"
    run(*JITNEY, "prepare", bare(brightest), tmp_path / "m.pt", *steps)
    assert "  red (" in run(*JITNEY, "run", tmp_path / "m.pt", "--input", tmp_path / "photo.jpg")
    jitney.export_onnx(tmp_path / "m.pt", tmp_path / "m.onnx")
    for name in ("m.pt", "m.onnx"):
        with jitney.Server({"m": jitney.load(tmp_path / name)}, port=0) as server:
            reply = run(
                "curl", "-s", "--data-binary", f"@{tmp_path / 'photo.jpg'}", server.url + INFER
            )
        classes = json.loads(reply)["outputs"][0]["data"]
        assert [text.split(":")[2] for text in classes] == ["red", "green", "blue"]


def test_rotation_grey_alpha_and_depth(saved, bare):
    def received(image, **options):
        (output,) = request(server, INFER, encoded(image, **options))[1]["outputs"]
        return np.reshape(output["data"], output["shape"])[0].transpose(1, 2, 0)

    small, exif = PHOTO.resize((6, 4)), Image.Exif()
    exif[0x0112] = 6  # To be turned a quarter clockwise.
    grey = np.asarray(small.convert("L"))
    spec = jitney.ValueSpec("x", dtype="uint8", shape=("n", 3, "h", "w"))
    model = jitney.load(bare(Identity())).with_signature(jitney.Signature((spec,), ()))
    models = {"m": model, "floats": saved(mlp(), torch.ones(1, 4))}
    with jitney.Server(models, port=0, max_image_pixels=1000) as server:
        np.testing.assert_array_equal(received(small, exif=exif), np.rot90(small, -1))
        np.testing.assert_array_equal(received(small.convert("RGBA")), small)
        for image in (small.convert("L"), Image.fromarray(grey.astype(np.uint16) * 257)):
            np.testing.assert_array_equal(received(image), np.dstack([grey] * 3))
        for route, body, message in [
            (INFER, encoded(PHOTO), "more than 1000 pixels"),
            (INFER, encoded(small)[:60], "damaged or incomplete"),
            ("/v2/models/floats/infer", encoded(small), "jitney prepare"),
        ]:
            status, reply = request(server, route, body)
            assert (status, message in reply["error"]) == (400, True), reply


def test_a_signature_alone_keeps_the_files_other_contents(tmp_path):
    torch.jit.script(mlp()).save(str(tmp_path / "bare.pt"), _extra_files={"notes.txt": "mine"})
    run(*JITNEY, "prepare", tmp_path / "bare.pt", tmp_path / "m.pt", "--input", "float32:n,4")
    assert (
        str(jitney.load(tmp_path / "m.pt").signature)
        == "(input: float32[n, 4]) -> (output: float32[n, 3])"
    )
    files = {"notes.txt": ""}
    torch.jit.load(tmp_path / "m.pt", _extra_files=files)
    assert files["notes.txt"] == b"mine"
    with pytest.raises(jitney.Error, match="there are 2 labels, and no output"):
        jitney.prepare(tmp_path / "m.pt", tmp_path / "n.pt", labels=["a", "b"])

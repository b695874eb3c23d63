"""The picture files that people upload. tifffile and OpenCV are the references."""

import io
import itertools
import json
import random
import struct
import warnings
from concurrent.futures import ThreadPoolExecutor

import cv2
import jitney
import numpy as np
import pytest
import tifffile
import torch
from jitney.model.formats import images
from PIL import Image
from support import Identity, mlp, request, run

INFER = "/v2/models/m/infer"
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
GREY = PIXELS[..., 0]


def encoded(pixels, format, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format, **options)
    return buffer.getvalue()


def tiff(array, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, array, **options)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path, models = tmp_path_factory.mktemp("models") / "m.pt", {}
    for name, module in {"m": Identity(), "bare": mlp()}.items():
        torch.jit.script(module).save(str(path))
        models[name] = jitney.load(path)
    spec = jitney.ValueSpec("x", dtype="uint8", shape=("h", "w", 3))
    models["m"] = models["m"].with_signature(jitney.Signature((spec,), ()))
    with jitney.Server(models, port=0) as running:
        yield running


def pixels_in(reply):
    (output,) = reply["outputs"]
    return np.reshape(output["data"], output["shape"])


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "i1", "i2", "i4", "f2", "f4", "f8"])
def test_a_tiff_gives_the_right_pixels_or_a_refusal_that_names_its_mode(dtype):
    white = 1.0 if dtype[0] == "f" else np.iinfo(dtype).max
    decoded = set()
    for colours, order, compression, planar in itertools.product(
        ["minisblack", "miniswhite", "rgb"], "<>", [None, "zlib"], [False, True]
    ):
        expected = PIXELS if colours == "rgb" else np.dstack([GREY] * 3)
        stored = {"minisblack": GREY, "miniswhite": 255 - GREY, "rgb": PIXELS}[colours]
        stored = (stored * (white / 255)).astype(dtype)
        layout = {}
        if planar and colours == "rgb":
            stored, layout = np.moveaxis(stored, 2, 0), {"planarconfig": "separate"}
        data = tiff(stored, photometric=colours, byteorder=order, compression=compression, **layout)
        try:
            outcome = images.decode(data)
        except jitney.InputError as error:
            outcome = str(error)
        if isinstance(outcome, str):
            assert f"mode ({np.dtype(dtype).name}, " in outcome
        else:
            np.testing.assert_array_equal(outcome, expected)
            decoded.add(colours)
    greys = {"minisblack", "miniswhite"}
    assert decoded == {"u1": greys | {"rgb"}, "u2": greys | {"rgb"}, "f4": greys}.get(dtype, set())


@pytest.mark.parametrize("value", [-0.5, 200, np.nan, np.inf])
def test_floats_outside_zero_to_one_are_refused(value):
    with pytest.raises(jitney.InputError, match="float32 samples outside 0 to 1"):
        images.decode(tiff(np.full((2, 2), value, "f4")))


def test_twelve_bits_are_scaled_as_twelve():
    # Two samples, 4095 and 2048, fill three bytes. Only the tags of an 8-bit file need changing.
    data = tiff(np.array([[0xFF, 0xF8, 0x00]], "u1"))
    for tag, kind, old, new in [(256, 4, 3, 2), (258, 3, 8, 12)]:
        data = data.replace(*(struct.pack("<HHII", tag, kind, 1, value) for value in (old, new)))
    assert images.decode(data, grey=True).ravel().tolist() == [255, 128]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_applied_once(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    png = encoded(PIXELS, "PNG", exif=exif)
    expected = cv2.imdecode(np.frombuffer(png, "u1"), cv2.IMREAD_COLOR_RGB)
    assert (orientation == 1) == np.array_equal(expected, PIXELS)
    for format in ("PNG", "TIFF"):
        np.testing.assert_array_equal(images.decode(encoded(PIXELS, format, exif=exif)), expected)
    for format in ("JPEG", "AVIF"):  # They are lossy.
        data = encoded(PIXELS, format, exif=exif, quality=100, subsampling="4:4:4")
        np.testing.assert_allclose(images.decode(data).astype(int), expected, atol=6)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_malformed_exif_does_not_spoil_a_good_picture(format):
    def exif(*fields):
        entries = b"".join(struct.pack("<HHI4s", *field) for field in fields)
        return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(fields)) + entries + bytes(4)

    plain = images.decode(encoded(PIXELS, format))
    turned, unit = (0x0112, 3, 1, b"\6"), (0x0128, 3, 1, b"\2")
    # A resolution as text, and as one byte; a maker as a float; pointers that lead nowhere.
    for field in [
        (0x011A, 2, 2, b"7"),
        (0x011A, 1, 1, b"7"),
        (0x010F, 11, 1, b"abcd"),
        (0x8769, 2, 4, b"abc"),
        (0x8825, 4, 1, b"\xff" * 4),
    ]:
        data = encoded(PIXELS, format, exif=exif(turned, field, unit))
        np.testing.assert_array_equal(images.decode(data), np.rot90(plain, -1))
    chance, good = random.Random(0), exif(turned, (0x011A, 3, 1, b"H"), unit)
    for _ in range(150):
        damaged = bytearray(good)
        damaged[chance.randrange(6, len(good))] = chance.choice([0, 1, 2, 5, 7, 12, 255])
        pixels = images.decode(encoded(PIXELS, format, exif=bytes(damaged)))
        np.testing.assert_array_equal(np.sort(pixels, None), np.sort(plain, None))


def test_malformed_exif_does_not_spoil_an_avif():
    exif = Image.Exif()
    exif[0x010F] = "maker"
    good = encoded(PIXELS, "AVIF", exif=exif)
    damaged = good.replace(exif.tobytes()[6:10], b"????")
    assert damaged != good
    np.testing.assert_array_equal(images.decode(damaged), images.decode(good))


def test_threads_that_decode_leave_the_warnings_filters_alone():
    def decode_and_look(_):
        images.decode(data)
        return list(warnings.filters)

    data, before = encoded(np.zeros((300, 300, 3), "u1"), "PNG"), list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        assert all(seen == before for seen in pool.map(decode_and_look, range(100)))
    assert warnings.filters == before


def test_bigtiff_netpbm_and_avif_bodies(server):
    plain_text = b"P3 7 5 255 " + " ".join(map(str, PIXELS.ravel())).encode()
    for body in (tiff(PIXELS, bigtiff=True), encoded(PIXELS, "PPM"), plain_text):
        np.testing.assert_array_equal(pixels_in(request(server, INFER, body)[1]), PIXELS)
    deep = b"P5 7 5 65535\n" + (GREY.astype("u2") * 257).astype(">u2").tobytes()
    np.testing.assert_array_equal(pixels_in(request(server, INFER, deep)[1])[..., 1], GREY)
    avif = encoded(PIXELS, "AVIF", quality=100, subsampling="4:4:4")
    np.testing.assert_allclose(pixels_in(request(server, INFER, avif)[1]), PIXELS, atol=3)


def test_other_files_are_refused_for_what_they_are(server):
    for route, body, message in [
        (INFER, b"\0\0\0\x18ftypheic" + bytes(40), "is none of JPEG"),
        (INFER, encoded(PIXELS, "JPEG2000"), "nor an image in a format"),
        (INFER, tiff(PIXELS, bigtiff=True, byteorder=">"), "big-endian BigTIFF"),
        (INFER, encoded(PIXELS, "JPEG")[:30], "damaged or incomplete"),
        ("/v2/models/bare/infer", encoded(PIXELS, "JPEG"), "jitney prepare"),
    ]:
        status, reply = request(server, route, body)
        assert (status, message in reply["error"]) == (400, True), reply


def test_forms_as_curl_sends_them(server, tmp_path):
    def post(*fields):
        flags = [flag for field in fields for flag in ("-F", field)]
        return json.loads(run("curl", "-s", *flags, server.url + INFER, cwd=tmp_path))

    (tmp_path / "a.png").write_bytes(encoded(PIXELS, "PNG"))
    (tmp_path / "a.json").write_text("{}")
    for fields in (["file=@a.png"], ["car=BMW 3 series", "data=@a.png", "x=1"], ["file=<a.png"]):
        np.testing.assert_array_equal(pixels_in(post(*fields)), PIXELS)
    assert "several images" in post("a=@a.png", "b=@a.png")["error"]
    assert "holds no image" in post("a=@a.json")["error"]


def test_a_form_that_is_cut_anywhere_is_refused(server):
    head = b'--a b\r\nContent-Disposition: form-data; name="f"; filename="f"\r\n\r\n'
    form = head + encoded(PIXELS, "PPM") + b"\r\n--a b--"
    headers = {"Content-Type": 'Multipart/Form-Data; Boundary="a b"'}
    np.testing.assert_array_equal(pixels_in(request(server, INFER, form, headers)[1]), PIXELS)
    for length in range(len(form)):
        assert "cut short" in request(server, INFER, form[:length], headers)[1]["error"]
    bare = {"Content-Type": "multipart/form-data"}
    assert "no valid boundary" in request(server, INFER, form, bare)[1]["error"]

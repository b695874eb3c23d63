import math

import cv2
import jitney
import numpy as np
import pytest
import skimage.data
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

warp = torch.ops.jitney.warp_perspective

MODES = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
BORDERS = {
    "constant": cv2.BORDER_CONSTANT,
    "replicate": cv2.BORDER_REPLICATE,
    "reflect": cv2.BORDER_REFLECT,
    "reflect_101": cv2.BORDER_REFLECT_101,
    "wrap": cv2.BORDER_WRAP,
}
DTYPES = [torch.uint8, torch.uint16, torch.float16, torch.bfloat16, torch.float32, torch.float64]
TILT = torch.tensor([[0.913, 0.207, -3.31], [-0.171, 1.043, 2.77], [1.3e-4, -2.1e-4, 1]]).double()

each_mode = pytest.mark.parametrize("mode", MODES)
each_border = pytest.mark.parametrize("border", BORDERS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def noise(*shape, dtype=torch.float32):
    return torch.randint(0, 256, shape).to(dtype)


def opencv(image, matrix, size, mode, border, fill=0.0, inverse=False):
    if len(image) == 2:  # With two channels, OpenCV rounds coordinates to 1/32 of a pixel.
        settings = matrix, size, mode, border, fill, inverse
        return torch.cat([opencv(plane, *settings) for plane in image.split(1)])
    padding = {"reflect": "symmetric", "reflect_101": "reflect", "wrap": "wrap"}.get(border)
    if mode == "bicubic" and padding and not inverse:
        # OpenCV's bicubic border is wrong more than one image size away, so NumPy pads instead.
        reach = int(sources(matrix, size).abs().max()) + 3
        image = torch.from_numpy(np.pad(image, [(0, 0), (reach, reach), (reach, reach)], padding))
        matrix = matrix @ torch.tensor([[1, 0, -reach], [0, 1, -reach], [0, 0, 1]]).double()
    result = cv2.warpPerspective(
        np.ascontiguousarray(image.permute(1, 2, 0).numpy()),
        matrix.double().numpy(),
        size[::-1],
        flags=MODES[mode] | (cv2.WARP_INVERSE_MAP if inverse else 0),
        borderMode=BORDERS[border],
        borderValue=(fill,) * 4,
    )
    return torch.from_numpy(result.reshape(*size, -1)).permute(2, 0, 1)


def sources(matrix, size):
    """Where each destination pixel comes from, as [H, W, (x, y)]."""
    y, x = torch.meshgrid(torch.arange(size[0]), torch.arange(size[1]), indexing="ij")
    points = torch.stack([x, y, torch.ones_like(x)], -1).double() @ matrix.double().inverse().T
    return points[..., :2] / points[..., 2:]


def assert_like_opencv(image, matrix, size, mode, border, fill=0.0):
    ours = warp(image, matrix, size, mode, border, fill).double()
    error = (ours - opencv(image, matrix, size, mode, border, fill).double()).abs()
    # OpenCV locates pixels in float32, so it may break a near tie the other way.
    if mode == "nearest":
        error = error[:, ((sources(matrix, size) % 1 - 0.5).abs() > 1e-3).all(-1)]
    limit = 0 if mode == "nearest" else 0.1 if image.is_floating_point() else 1
    assert (error <= limit).all(), error.max()


def grid_sampled(image, matrix, size, mode, border):
    grid = sources(matrix, size) / (torch.tensor(image.shape[:-3:-1]) - 1) * 2 - 1
    padding = {"constant": "zeros", "replicate": "border", "reflect_101": "reflection"}[border]
    return F.grid_sample(image, grid.expand(len(image), -1, -1, -1), mode, padding, True)


@each_mode
@each_border
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["astronaut", "camera"])
def test_photographs_match_opencv(name, dtype, border, mode):
    photo = np.atleast_3d(getattr(skimage.data, name)())
    image = torch.from_numpy(photo).to(dtype).permute(2, 0, 1)
    assert_like_opencv(image, TILT, (540, 601), mode, border, fill=77.0)


@st.composite
def scenes(draw):
    torch.manual_seed(draw(st.integers(0, 2**31)))
    shape = draw(st.integers(1, 4)), draw(st.integers(2, 40)), draw(st.integers(2, 70))
    steps = [draw(st.integers(1, 2)) for _ in shape]
    order = draw(st.permutations(range(3)))
    dense = noise(*[shape[i] * steps[i] for i in order], dtype=draw(st.sampled_from(DTYPES)))
    image = dense.permute(*np.argsort(order))[:: steps[0], :: steps[1], :: steps[2]]
    angle, scale = torch.rand(()).item() * 2 * math.pi, 2 ** (torch.rand(()).item() * 3 - 1.5)
    cos, sin = scale * math.cos(angle), scale * math.sin(angle)
    backwards = torch.tensor([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]).double()
    backwards[:2, 2] = torch.rand(2) * 30
    backwards[2, :2] = (torch.rand(2) - 0.5) / 200
    size = draw(st.integers(1, 30)), draw(st.integers(1, 70))
    mode, border = draw(st.sampled_from(list(MODES))), draw(st.sampled_from(list(BORDERS)))
    return image, backwards.inverse(), size, mode, border


@given(scenes())
@settings(max_examples=200)
def test_random_scenes_match_opencv(scene):
    image, *rest = scene
    assert_like_opencv(image if image.dtype == torch.uint8 else image.float(), *rest, fill=9.0)


@given(scenes())
@settings(max_examples=200)
def test_results_do_not_depend_on_strides(scene):
    image, matrix, *rest = scene
    expected = warp(image.contiguous(), matrix.contiguous(), *rest)
    interleaved = image.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    assert torch.equal(warp(image, matrix.T.contiguous().T, *rest), expected)
    assert torch.equal(warp(interleaved, matrix, *rest), expected)


@each_mode
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_float32_rounded_once(dtype, mode):
    image = (torch.randn(3, 40, 50) * 10 ** torch.linspace(-8, 4.3, 50)).to(dtype)
    expected = warp(image.float(), TILT, None, mode).to(dtype)
    torch.testing.assert_close(
        warp(image, TILT, None, mode), expected, rtol=0, atol=0, equal_nan=True
    )


@each_mode
@pytest.mark.parametrize("border", ["constant", "replicate", "reflect_101"])
def test_values_and_gradients_match_grid_sample(border, mode):
    image, incoming = torch.rand(2, 3, 37, 45).double(), torch.randn(2, 3, 41, 300).double()

    def results(function, dtype):
        inputs = image.to(dtype).requires_grad_(), TILT.clone().requires_grad_()
        output = function(*inputs, (41, 300), mode, border)
        return output, *torch.autograd.grad(output, inputs, incoming.to(dtype))

    expected = results(grid_sampled, torch.float64)
    for dtype, tolerance in [
        (torch.float64, 1e-10),
        (torch.float32, 2e-3 if mode == "bilinear" else 1e-4),
    ]:
        if (dtype, mode) == (torch.float32, "nearest"):
            continue  # Near ties differ; the kernel tests cover it.
        for actual, wanted in zip(results(warp, dtype), expected, strict=True):
            assert (actual - wanted).abs().max() <= tolerance * wanted.abs().max()


@each_mode
@each_border
@pytest.mark.parametrize("inverse", [False, True])
def test_gradcheck(inverse, border, mode):
    image = torch.rand(2, 2, 4, 5).double().requires_grad_()
    matrix = (TILT + torch.rand(2, 3, 3) / 50).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda i, m: warp(i, m, [5, 6], mode, border, 0.3, inverse), (image, matrix)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_gradients_do_not_depend_on_layout_or_dtype(dtype):
    image = noise(2, 3, 30, 40) / 256

    def gradients(x):
        inputs = x.detach().requires_grad_(), TILT.float().requires_grad_()
        return torch.autograd.grad(warp(*inputs).sum(), inputs)

    grad_image, grad_matrix = gradients(image.to(dtype, memory_format=torch.channels_last))
    torch.testing.assert_close(grad_image, gradients(image)[0].to(dtype))
    torch.testing.assert_close(grad_matrix, gradients(image)[1], rtol=1e-4, atol=1e-3)


def test_a_second_derivative_is_refused():
    image = torch.rand(4, 4, requires_grad=True)
    (gradient,) = torch.autograd.grad(warp(image, TILT).square().sum(), image, create_graph=True)
    with pytest.raises(RuntimeError, match="not implemented"):
        gradient.sum().backward()


@each_mode
@each_dtype
def test_identity_and_whole_pixel_shifts_are_exact(dtype, mode):
    image = noise(3, 32, 300, dtype=dtype)
    assert torch.equal(warp(image, torch.eye(3) * 3, None, mode), image)
    shifted = warp(image, torch.tensor([[1.0, 0, 5], [0, 1, -3], [0, 0, 1]]), None, mode, fill=8.0)
    assert torch.equal(shifted[:, :-3, 5:], image[:, 3:, :-5])
    assert (shifted[:, :, :5].float() == 8).all()


@each_mode
def test_identity_does_not_spread_nan_or_infinity(mode):
    image = torch.rand(20, 40)
    image[5, 7], image[9, 30] = math.nan, math.inf
    result = warp(image, torch.eye(3), None, mode, fill=math.nan)
    torch.testing.assert_close(result, image, rtol=0, atol=0, equal_nan=True)


def test_outermost_pixel_centres_keep_their_full_value():
    sheared = warp(torch.ones(12, 16), torch.tensor([[1, 0.5, 0], [0, 1, 0], [0, 0, 1]]))
    assert sheared[0].tolist() == [1] * 16
    assert sheared[1].tolist() == [0.5] + [1] * 15


def test_nearest_breaks_ties_as_opencv_does():
    image, double = noise(1, 20, 40, dtype=torch.uint8), torch.diag(torch.tensor([2.0, 2, 1]))
    expected = opencv(image, double, (42, 82), "nearest", "constant")
    assert torch.equal(warp(image, double, (42, 82), "nearest"), expected)


@each_mode
@each_border
def test_pixels_on_the_horizon_take_the_fill_value(border, mode):
    image, matrix = noise(1, 4, 4), torch.tensor([[1.0, 0, 0], [0, 1, 0], [-1, 0, 1]])
    result = warp(image, matrix, None, mode, border, 99.0, True)
    assert result[0, :, 1].tolist() == [99] * 4
    assert torch.equal(result[0, :, 0], image[0, :, 0])
    assert result.isfinite().all()
    if border == "constant":  # With other borders, OpenCV gives NaN there.
        expected = opencv(image, matrix, (4, 4), mode, border, 99.0, True)
        assert torch.equal(result[0, :, 1], expected[0, :, 1])


@each_border
@pytest.mark.parametrize("entry", [1.0, 0.0, math.nan, math.inf])
def test_an_unusable_matrix_fills_only_its_own_image(entry, border):
    images = noise(3, 2, 9, 11).requires_grad_()
    matrices = torch.stack([TILT, torch.full((3, 3), entry), TILT]).requires_grad_()
    result = warp(images, matrices, None, "bilinear", border, 5.0)
    assert (result[1] == 5).all()
    assert torch.equal(result[::2], warp(images[::2], TILT, None, "bilinear", border, 5.0))
    for gradient in torch.autograd.grad(result.sum(), (images, matrices)):
        assert (gradient[1] == 0).all()
        assert gradient.isfinite().all()


def test_huge_coordinates_wrap_exactly():
    image = noise(5, 7)
    far = torch.tensor([[1, 0, 7 * 2.0**40 + 2], [0, 1, 0], [0, 0, 1]], dtype=torch.float64)
    assert torch.equal(warp(image, far, None, "bilinear", "wrap"), image.roll(2, 1))


def test_a_large_image_is_located_to_a_small_fraction_of_a_pixel():
    image = (torch.arange(2**22) % 2).float().expand(2, -1)
    shift = torch.tensor([[1, 0, 2**22 - 99.9], [0, 1, 0], [0, 0, 1]], dtype=torch.float64)
    result = warp(image, shift, (1, 64), inverse=True)
    torch.testing.assert_close(result[0], torch.tensor([0.1, 0.9]).repeat(32), rtol=0, atol=1e-5)


def test_offsets_past_32_bits():
    image = torch.empty(3, 2**31 + 64, dtype=torch.uint8)[:, :64]  # Its other pages stay untouched.
    image.copy_(noise(3, 64))
    shift = torch.tensor([[1, 0, 0.25], [0, 1, 0.25], [0, 0, 1]])
    assert torch.equal(warp(image, shift), warp(image.contiguous(), shift))


def test_batch_forms_and_memory_formats():
    images, matrices = noise(2, 3, 9, 20), torch.stack([TILT, TILT.inverse()])
    each = torch.stack(
        [warp(image, matrix) for image, matrix in zip(images, matrices, strict=True)]
    )
    assert torch.equal(warp(images, matrices), each)
    assert torch.equal(warp(images, TILT)[0], each[0])
    assert torch.equal(warp(images[0, 1], TILT), each[0, 1])
    assert torch.equal(warp(images[0, 1].expand(3, -1, -1), TILT)[2], each[0, 1])
    assert warp(images, TILT).is_contiguous()
    last = warp(images.contiguous(memory_format=torch.channels_last), TILT)
    assert last.is_contiguous(memory_format=torch.channels_last)
    assert warp(noise(9, 20, 3).permute(2, 0, 1), TILT).permute(1, 2, 0).is_contiguous()
    assert warp(images[:0], TILT).shape == (0, 3, 9, 20)
    assert warp(images, TILT, (0, 4)).shape == (2, 3, 0, 4)


def test_fill_saturates():
    away = torch.tensor([[1.0, 0, 50], [0, 1, 0], [0, 0, 1]])
    assert warp(noise(2, 2, dtype=torch.uint8), away, fill=300.0).tolist() == [[255, 255]] * 2


def test_autocast_takes_a_predicted_matrix():
    image = noise(3, 8, 8)
    with torch.autocast("cpu"):
        result = warp(image, torch.eye(3) @ torch.eye(3))
    assert torch.equal(result, image)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"matrix": torch.ones(2, 3)}, r"shape \[2, 3\].*append the row \[0, 0, 1\]"),
        ({"matrix": torch.eye(3).long()}, "matrix has dtype int64; convert"),
        ({"matrix": torch.ones(5, 3, 3)}, "there are 5 matrices"),
        ({"matrix": torch.eye(3, device="meta")}, "move them to one device"),
        ({"image": torch.ones(4)}, r"expected \[H, W\]"),
        ({"image": torch.ones(4, 4).int()}, "image has dtype int32; convert"),
        ({"image": torch.ones(0, 4), "size": [2, 2]}, "no pixel to sample"),
        ({"image": torch.ones(1, 1).expand(1, 2**29), "size": [2, 2]}, "a side may be at most"),
        ({"image": torch.ones(4, 4).byte(), "fill": math.nan}, "uint8 cannot hold"),
        ({"size": [4]}, r"expected \(height, width\)"),
        ({"size": [-1, 4]}, "neither negative"),
        ({"mode": "linear"}, "use one of nearest, bilinear, bicubic"),
        ({"border": "zeros"}, "use one of constant, replicate"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(RuntimeError, match=message):
        warp(**{"image": torch.ones(2, 1, 4, 4), "matrix": torch.eye(3)} | change)


class TestPerspectiveMatrix:
    square = torch.tensor([[0.0, 0], [90, 0], [90, 60], [0, 60]])

    def test_matches_opencv_in_a_batch_and_when_scripted(self):
        targets = self.square + torch.rand(2, 5, 4, 2) * 25
        for function in (jitney.perspective_matrix, torch.jit.script(jitney.perspective_matrix)):
            matrices = function(self.square, targets).view(-1, 3, 3)
            for matrix, target in zip(matrices, targets.view(-1, 4, 2), strict=True):
                expected = cv2.getPerspectiveTransform(self.square.numpy(), target.numpy())
                np.testing.assert_allclose(matrix, expected, rtol=1e-4, atol=1e-6)

    def test_takes_lists_and_arrays(self):
        matrix = jitney.perspective_matrix(self.square.int().tolist(), self.square.numpy() * 2)
        torch.testing.assert_close(matrix, torch.diag(torch.tensor([2.0, 2, 1])))

    def test_gradcheck(self):
        points = [(self.square + torch.rand(4, 2) * 9).double().requires_grad_() for _ in range(2)]
        assert torch.autograd.gradcheck(jitney.perspective_matrix, points)

    @pytest.mark.parametrize("corner", [[0, 0], [30.3, 20.2], [math.nan, 0]])
    def test_degenerate_points_give_zeros_only_for_their_own_sample(self, corner):
        points = self.square.repeat(2, 1, 1)
        points[0, 1] = torch.tensor(corner)
        for pair in [(points, self.square), (self.square, points)]:
            matrices = jitney.perspective_matrix(*pair)
            torch.testing.assert_close(matrices, torch.stack([torch.zeros(3, 3), torch.eye(3)]))

    def test_a_wrong_shape_is_named(self):
        with pytest.raises(ValueError, match=r"shape \[3, 2\], expected \[..., 4, 2\]"):
            jitney.perspective_matrix(self.square[:3], self.square)

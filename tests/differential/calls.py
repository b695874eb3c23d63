"""The inputs that each model is called on. Most are chosen to break fast algorithms."""

import random

import torch


def inputs_of(shape, seed):
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.randn(shape, generator=generator) for _ in "xy")


def calls_of(shape, seed):
    """Pairs of a label and a function that makes fresh inputs, since a model may write to them."""
    rng = random.Random(seed)

    def sized(sizes):
        return lambda: inputs_of(sizes, seed + 1)

    def changed(change):
        return lambda: tuple(map(change, inputs_of(shape, seed + 2)))

    def with_one(value):
        at = rng.randrange(torch.Size(shape).numel())

        def make():
            x, y = inputs_of(shape, seed + 3)
            x.view(-1)[at] = value
            return x, y

        return make

    def resized():
        free = {2: [0], 3: [0, rng.choice([1, 2])], 4: [0, 2, 3]}[len(shape)]

        def size(d):
            return rng.choice([1, 2, 4, 6] if d == 0 else [1, 2, 3, 5, 6, 10, 11, 17, 22, 31, 37])

        return sized([size(d) if d in free else n for d, n in enumerate(shape)])

    def half_blank(x):
        x[..., x.size(-1) // 2 :] = 0
        return x

    yield "example", lambda: inputs_of(shape, seed)
    yield from ((f"size{i}", resized()) for i in range(4))
    yield "empty", sized((0, *shape[1:]))
    yield "unbatched", sized(shape[1:])
    yield "channels_last", changed(lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1))
    yield "strided", changed(lambda x: x.repeat_interleave(2, -1)[..., ::2])
    yield "zeros", changed(torch.zeros_like)
    yield "half_blank", changed(half_blank)
    yield "pixels", changed(lambda x: (x * 50 + 128).round().clamp(0, 255))
    yield "offset", changed(lambda x: x + 1000)
    yield "tiny", changed(lambda x: x * 1e-6)
    yield "huge", changed(lambda x: x * 1e12)
    yield "outlier", with_one(rng.choice([-9999.0, 1e6, 1e20]))
    yield "nan", with_one(float("nan"))
    yield "inf", with_one(rng.choice([1, -1]) * float("inf"))
    yield "double", changed(torch.Tensor.double)
    yield "half", changed(torch.Tensor.half)
    yield "caller_autocast", sized(shape)

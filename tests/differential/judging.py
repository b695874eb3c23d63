"""Compares answers with torch's, without jitney's own verifier.

An element may differ by a tolerance times the sum of its size and its tensor's mean size. More than
that counts as noise if the original's own answer moves nearly as far when its inputs and weights
change in the last bits, when it computes in float64, or when torch's optimiser is turned on.
"""

import contextlib
import functools

import jitney
import torch

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
NOISE_FACTOR = 20


def call(model, label, make, optimised=True):
    """Copies of the results, or the exception. The results themselves are then spoilt, which must
    not reach the model."""
    with torch.no_grad(), torch.jit.optimized_execution(optimised):
        try:
            with torch.autocast("cpu", enabled=label == "caller_autocast"):
                results = model(*make())
        except Exception as error:
            return error
        copies = [result.clone() for result in results]
        for result in results if isinstance(model, jitney.Model) else ():
            with contextlib.suppress(RuntimeError):  # An expanded one.
                result.fill_(77)
        return copies


@functools.lru_cache(2)
def original(path):
    """The model, and each of its tensors beside a copy."""
    model = torch.jit.load(path)
    return model, [(tensor, tensor.clone()) for tensor in model.state_dict().values()]


def answers(path, label, make, repeats, jitter=None):
    """Those of torch.jit.load, from the saved state. `jitter` seeds a change in the last bits."""
    model, saved = original(path)
    for tensor, values in saved:
        tensor.copy_(values)
    if jitter is None:
        return [call(model, label, make, False) for _ in range(repeats)]
    generator = torch.Generator().manual_seed(jitter)
    bits = 2.0**-8 if label == "caller_autocast" else 2.0**-22

    def shake(x):
        return x.mul_(1 + bits * torch.randn(x.shape, generator=generator))

    for weight in model.parameters():
        shake(weight.data)
    return [call(model, label, lambda: tuple(map(shake, make())), False) for _ in range(repeats)]


def gap(actual, expected):
    """How far apart each pair is. Infinite if only one is finite, or if they are not alike."""
    actual, expected = actual.double(), expected.double()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return torch.where(same, 0.0, (actual - expected).abs().nan_to_num(torch.inf, torch.inf))


def judge(actual, expected, shaken, tolerance=None):
    """A verdict, and what was seen. `shaken()` gives other answers of the original's."""
    if isinstance(expected, Exception):
        return ("both_refuse" if isinstance(actual, Exception) else "only_torch_refuses"), ""
    if isinstance(actual, Exception):
        return "refused", str(actual)[:300]
    verdict = "same"
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        if (a.dtype, a.shape) != (e.dtype, e.shape):
            forms = [(o[index].dtype, o[index].shape) for o in shaken() if isinstance(o, list)]
            if (a.dtype, a.shape) in forms:
                return "noise", ""
            return "WRONG_FORM", f"{a.dtype} {list(a.shape)} for {e.dtype} {list(e.shape)}"
        sizes, errors = e.double().abs().nan_to_num(0, 0), gap(a, e)
        typical = sizes.sum() / e.isfinite().sum().clamp(min=1)
        beyond = errors > (tolerance or TOLERANCES.get(e.dtype, 0)) * (sizes + typical)
        if not beyond.any():
            continue
        others = [o[index] for o in shaken() if isinstance(o, list) and o[index].shape == e.shape]
        noise = max((float(gap(other, e).max()) for other in others), default=0.0)
        worst = float(errors[beyond].max())
        if worst > NOISE_FACTOR * noise:
            at = int((errors * beyond).nan_to_num(0, 1e300).argmax())
            seen = (
                f"output {index}: {int(beyond.sum())} of {e.numel()} differ, worst "
                f"{float(a.flatten()[at]):.6g} for {float(e.flatten()[at]):.6g} "
                f"(typical {float(typical):.3g}, noise {noise:.2g})"
            )
            return ("WRONG_NONFINITE" if worst == torch.inf else "WRONG"), seen
        verdict = "noise"
    return verdict, ""


def where_finite(actual, expected):
    """What overflow or an infinity makes of a sum depends on its order, so that is left open."""
    if isinstance(actual, Exception) or isinstance(expected, Exception):
        return actual

    def alike(a, e):
        return (a.dtype, a.shape) == (e.dtype, e.shape)

    return [
        torch.where(e.isfinite(), a, e) if alike(a, e) else a
        for a, e in zip(actual, expected, strict=True)
    ]


def where_not_nan(actual, expected):
    """An export may spread a NaN further than torch does, but may not lose one."""
    if isinstance(actual, Exception) or isinstance(expected, Exception):
        return actual

    def alike(a, e):
        return (a.dtype, a.shape) == (e.dtype, e.shape)

    return [
        torch.where(a.isnan(), e, a) if alike(a, e) else a
        for a, e in zip(actual, expected, strict=True)
    ]


def shaken_answers(path, label, make, repeats, turn, stateful):
    others = [answers(path, label, make, repeats, jitter)[turn] for jitter in range(3)]
    optimising = torch.jit.load(path)
    turns = [call(optimising, label, make) for _ in range(3)]
    others += [turns[turn]] if stateful else turns
    return [*others, in_float64(path, label, make, turn, like=others[0])]


def in_float64(path, label, make, turn, like):
    """Shows the rounding of torch's own sums, which changing last bits may leave as it is."""
    model = torch.jit.load(path).double()
    for _ in range(turn + 1):
        results = call(model, label, lambda: [x.double() for x in make()], False)
    if isinstance(results, Exception) or isinstance(like, Exception):
        return None
    return [result.to(other.dtype) for result, other in zip(results, like, strict=True)]


def compare(model, path, calls, repeats, tolerance=None):
    """Yields a label, a verdict and what was seen, for each call."""
    for label, make in calls:
        model.reset()
        expected = answers(path, label, make, repeats)

        loose = 5e-2 if label == "caller_autocast" else tolerance
        for turn in range(repeats):
            actual = call(model, label, make)
            if label in ("inf", "outlier", "huge"):
                actual = where_finite(actual, expected[turn])
            if label in ("nan", "inf") and model.info.format == "onnx":
                actual = where_not_nan(actual, expected[turn])
            shaken = functools.partial(
                shaken_answers, path, label, make, repeats, turn, model.stateful
            )
            verdict, seen = judge(actual, expected[turn], shaken, loose)
            if verdict not in ("same", "noise"):
                break
        yield label, verdict, seen

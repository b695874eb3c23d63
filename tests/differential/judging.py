"""Judges a random model's answers by the rule in corpus/reference.py, with an allowance for noise.

A mismatch counts as noise if the original's own answer moves nearly as far when its inputs and
weights change in the last bits, when it computes in float64, or when torch's optimiser is on.
"""

import contextlib
import functools

import jitney
import torch
from corpus.reference import absolute_error, describe, mismatches

NOISE_FACTOR = 20
BFLOAT16_TOLERANCE = 5e-2


def call(model, label, make, optimised=True):
    """Returns copies of the results, or the exception. It then overwrites jitney's results, which
    must not affect the model's weights or state."""
    with torch.no_grad(), torch.jit.optimized_execution(optimised):
        try:
            with torch.autocast("cpu", enabled=label == "caller_autocast"):
                results = model(*make())
        except Exception as error:
            return error
        copies = [result.clone() for result in results]
        for result in results if isinstance(model, jitney.Model) else ():
            with contextlib.suppress(RuntimeError):  # An expanded tensor cannot be written.
                result.fill_(77)
        return copies


@functools.lru_cache(2)
def original(path):
    """Loads the model, with a saved copy of each tensor for restoring its state."""
    model = torch.jit.load(path)
    return model, [(tensor, tensor.clone()) for tensor in model.state_dict().values()]


def answers(path, label, make, repeats, jitter=None):
    """The original's answers from its saved state. `jitter` seeds a change in the last bits."""
    model, saved = original(path)
    for tensor, values in saved:
        tensor.copy_(values)
    if jitter is None:
        return [call(model, label, make, False) for _ in range(repeats)]
    generator = torch.Generator().manual_seed(jitter)
    bits = 2.0**-8 if label == "caller_autocast" else 2.0**-22

    def perturb(x):
        return x.mul_(1 + bits * torch.randn(x.shape, generator=generator))

    for weight in model.parameters():
        perturb(weight.data)
    return [call(model, label, lambda: tuple(map(perturb, make())), False) for _ in range(repeats)]


def judge(actual, expected, perturbed, tolerance=None):
    """Returns a verdict and its details. `perturbed()` gives the original's other answers."""
    if isinstance(expected, Exception):
        return ("both_refuse" if isinstance(actual, Exception) else "only_torch_refuses"), ""
    if isinstance(actual, Exception):
        return "refused", str(actual)[:300]
    verdict = "same"
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        if (a.dtype, a.shape) != (e.dtype, e.shape):
            forms = [(o[index].dtype, o[index].shape) for o in perturbed() if isinstance(o, list)]
            if (a.dtype, a.shape) in forms:
                return "noise", ""
            return "WRONG_FORM", f"{a.dtype} {list(a.shape)} for {e.dtype} {list(e.shape)}"
        usual = BFLOAT16_TOLERANCE if e.dtype == torch.bfloat16 else None
        beyond = mismatches(a, e, tolerance or usual)
        if not beyond.any():
            continue
        others = [
            o[index] for o in perturbed() if isinstance(o, list) and o[index].shape == e.shape
        ]
        noise = max((float(absolute_error(other, e).max()) for other in others), default=0.0)
        worst = float(absolute_error(a, e)[beyond].max())
        if worst > NOISE_FACTOR * noise:
            seen = f"output {index}: {describe(a, e, beyond)} (noise {noise:.2g})"
            return ("WRONG_NONFINITE" if worst == torch.inf else "WRONG"), seen
        verdict = "noise"
    return verdict, ""


def excuse(actual, expected, excused):
    """Replaces the elements that the mask `excused(a, e)` selects by the expected ones."""
    if isinstance(actual, Exception) or isinstance(expected, Exception):
        return actual
    return [
        torch.where(excused(a, e), e, a) if (a.dtype, a.shape) == (e.dtype, e.shape) else a
        for a, e in zip(actual, expected, strict=True)
    ]


def perturbed_answers(path, label, make, repeats, turn, stateful):
    others = [answers(path, label, make, repeats, jitter)[turn] for jitter in range(3)]
    optimising = torch.jit.load(path)
    turns = [call(optimising, label, make) for _ in range(3)]
    others += [turns[turn]] if stateful else turns
    return [*others, in_float64(path, label, make, turn, like=others[0])]


def in_float64(path, label, make, turn, like):
    """The answer in float64, which reveals rounding in torch's sums that perturbing may miss."""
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

        loose = BFLOAT16_TOLERANCE if label == "caller_autocast" else tolerance
        for turn in range(repeats):
            actual = call(model, label, make)
            if label in ("inf", "outlier", "huge"):
                # Whether a sum overflows, and to what, depends on the order of its terms.
                actual = excuse(actual, expected[turn], lambda a, e: ~e.isfinite())
            if label in ("nan", "inf") and model.info.format == "onnx":
                # An export may spread a NaN further than torch does, but may not lose one.
                actual = excuse(actual, expected[turn], lambda a, e: a.isnan())
            perturbed = functools.partial(
                perturbed_answers, path, label, make, repeats, turn, model.stateful
            )
            verdict, seen = judge(actual, expected[turn], perturbed, loose)
            if verdict not in ("same", "noise"):
                break
        yield label, verdict, seen

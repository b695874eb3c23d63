"""Layers for quantization-aware training. Weights are rounded to a grid of evenly spaced levels,
and activations and biases stay float.

Each layer computes with exactly ``scale * codes``, which is what :func:`jitney.quantize` then
packs. Gradients use the straight-through estimator.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jitney.errors import Error
from jitney.nn.thresholds import guard


class TrainableGrid(nn.Module):
    """The base class of the four layers."""

    weight: Tensor
    bits: int

    def codes_and_scale(self, adapt: bool = False) -> tuple[Tensor, Tensor]:
        """Integer codes in the weight's shape, and one scale, which ``adapt`` refits."""
        raise NotImplementedError

    def reset_grid(self) -> None:
        """Fits the grid to the current weights. Call it after you assign new weights."""
        raise NotImplementedError

    def effective_weight(self, adapt: bool = False) -> Tensor:
        codes, scale = self.codes_and_scale(adapt)
        return scale * codes + (self.weight - self.weight.detach())

    def sparsity(self) -> float:
        """The percentage of weights that are zero."""
        return 100 * float((self.codes_and_scale()[0] == 0).double().mean())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # A float model's checkpoint has no grid, and gets one that suits its weights.
        own = [name for name in self.state_dict() if name not in ("weight", "bias")]
        from_float = prefix + "weight" in state_dict and prefix + own[0] not in state_dict
        if from_float:
            state_dict.update({prefix + name: getattr(self, name) for name in own})
        super()._load_from_state_dict(state_dict, prefix, *args)
        if from_float:
            self.reset_grid()


class _LimitGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient.clamp(-0.001, 0.001)


class _Ternary(TrainableGrid):
    """He and Fan's method (arXiv:1810.01018). The threshold around the weights' mean is learned,
    and the scale is the mean of a Gaussian's tail beyond that threshold."""

    def _add_grid(self) -> None:
        self.bits = 2
        self.delta_th = nn.Parameter(self.weight.new_empty(1))
        self.reset_grid()
        guard(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        guard(self)

    def reset_grid(self) -> None:
        with torch.no_grad():
            self.delta_th.copy_(0.05 * self.weight.abs().max())

    def codes_and_scale(self, adapt: bool = False) -> tuple[Tensor, Tensor]:
        weight = self.weight if self.weight.dtype == torch.float64 else self.weight.float()
        threshold: Tensor = self.delta_th
        if not torch.jit.is_scripting() and not torch.jit.is_tracing():
            threshold = _LimitGradient.apply(threshold)  # type: ignore[no-untyped-call]
        mean = weight.mean()
        # If all weights are equal, the variance is zero and every code is 0.
        variance = (weight - mean).square().sum() / max(weight.numel() - 1, 1)
        spread = variance.clamp(min=1e-24).sqrt()
        threshold = threshold.abs().clamp(max=3 * spread.detach()).squeeze(0)
        a = threshold / spread
        hazard = torch.exp(-a * a / 2) * math.sqrt(2 / math.pi) / torch.erfc(a / math.sqrt(2))
        codes = (weight > mean + threshold).int() - (weight < mean - threshold).int()
        return codes.to(self.weight.dtype), (mean + spread * hazard).to(self.weight.dtype)


class _Uniform(TrainableGrid):
    """Codes from -H to H, with H = 2^(bits - 1) - 1, and a step fitted by least squares."""

    step_size: Tensor

    def _add_grid(self, bits: int) -> None:
        if type(bits) is not int or not 2 <= bits <= 8:
            raise Error(f"bits is {bits!r}; use 2 to 8")
        self.bits = bits
        self.highest = 2 ** (bits - 1) - 1
        self.register_buffer("step_size", self.weight.new_ones(1))
        # Unused here, but checkpoints contain it: the value of each bit in two's complement.
        bit_values = [-(2 ** (bits - 1))] + [2**i for i in reversed(range(bits - 1))]
        self.register_buffer("b_w", self.weight.new_tensor(bit_values).unsqueeze(1))
        self.reset_grid()

    def reset_grid(self) -> None:
        weight = self.weight.detach().float()
        steps = weight.abs().max() / self.highest * torch.logspace(0, -1, 48, device=weight.device)
        errors = torch.stack([self._error(weight, step) for step in steps])
        step = steps.gather(0, errors.argmin(0, keepdim=True))
        for _ in range(8):
            step = self._refit(weight, step)
        self.step_size.copy_(step)

    def codes_and_scale(self, adapt: bool = False) -> tuple[Tensor, Tensor]:
        weight = self.weight.detach()
        # One least-squares iteration for each training step is enough to track the weights.
        step = self._refit(weight, self.step_size) if adapt else self.step_size
        # A checkpoint from another program may hold a stale step, because such programs compute
        # with the widest step. Use whichever step has the smaller error.
        widest = weight.abs().max() / self.highest
        step = torch.where(self._error(weight, step) <= self._error(weight, widest), step, widest)
        if adapt:
            self.step_size.copy_(step)
        return self._codes(weight, step), step.squeeze(0)

    def _codes(self, weight: Tensor, step: Tensor) -> Tensor:
        return (
            (weight / torch.where(step == 0, 1.0, step)).round().clamp(-self.highest, self.highest)
        )

    def _error(self, weight: Tensor, step: Tensor) -> Tensor:
        return (self._codes(weight, step) * step - weight).float().square().sum()

    def _refit(self, weight: Tensor, step: Tensor) -> Tensor:
        codes = self._codes(weight, step).float()
        fitted = (codes * weight).sum() / codes.square().sum().clamp(min=1)
        return fitted.to(step.dtype).reshape(1)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        weight, step = state_dict.get(prefix + "weight"), state_dict.get(prefix + "step_size")
        if weight is not None and step is not None:
            state_dict[prefix + "step_size"] = step.reshape(-1)
            # A frozen checkpoint holds the codes in place of the weights, and no key marks it.
            # Float weights that happen to be integers, such as an identity matrix, can be told
            # apart because their range already matches the grid's.
            largest = weight.abs().max()
            spans = 0.5 <= largest / (step.abs().max() * self.highest) <= 2
            if (weight == weight.round()).all() and not spans:
                if largest > self.highest:
                    raise Error(f"{prefix}weight holds the code {largest:g}, past ±{self.highest}")
                state_dict[prefix + "weight"] = weight * step
        super()._load_from_state_dict(state_dict, prefix, *args)


class TernaryLinear(_Ternary, nn.Linear):
    """``nn.Linear`` with weights of -S, 0 and S. Its state also has ``delta_th``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._add_grid()

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.effective_weight(), self.bias)


class TernaryConv2d(_Ternary, nn.Conv2d):
    """``nn.Conv2d`` with weights of -S, 0 and S. Its state also has ``delta_th``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._add_grid()

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.effective_weight(), self.bias)


class QuantLinear(_Uniform, nn.Linear):
    """``nn.Linear`` with weights of 2 to 8 bits. Its state also has ``step_size`` and ``b_w``."""

    def __init__(self, *args: Any, bits: int = 8, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._add_grid(bits)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.effective_weight(self.training), self.bias)


class QuantConv2d(_Uniform, nn.Conv2d):
    """``nn.Conv2d`` with weights of 2 to 8 bits. Its state also has ``step_size`` and ``b_w``."""

    def __init__(self, *args: Any, bits: int = 8, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._add_grid(bits)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.effective_weight(self.training), self.bias)

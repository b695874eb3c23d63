"""A *site* is one weight that can be packed, whether it was found in a Python module or in a
graph."""

from dataclasses import dataclass, field, replace

from torch import Tensor, nn
from torch.nn import functional as F

from jitney.errors import Error
from jitney.quantization import packing
from jitney.quantization.calibration import Moments, round_compensating
from jitney.quantization.grid import Grid, Rounded, round_to_grid
from jitney.quantization.packed import PackedConv2d, PackedLayer, PackedLinear
from jitney.quantization.report import LayerReport

# Calibration needs fan_in² floats and fan_in³ steps for each layer.
_MAX_CALIBRATED_FAN_IN = 8192
_MAX_PATCHES_PER_CALL = 16384


@dataclass(eq=False)
class Site:
    name: str
    weight: Tensor
    #: For a convolution, a layer with its geometry. That layer's weight is not used.
    conv: nn.Conv2d | None = None
    #: For a layer that was trained on a grid, its codes and scales, which are kept exactly.
    trained: Rounded | None = None
    #: The layer that :meth:`run` uses, or ``None`` to use the float weight.
    layer: PackedLayer | None = None
    recording: bool = False
    _moments: Moments | None = None
    _rounded: dict[Grid, Rounded] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.weight = self.weight.detach().cpu()
        if not self.weight.isfinite().all():
            raise Error(f"cannot quantize '{self.name}': its weights hold NaN or infinity")

    def run(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.layer is not None:
            self.layer.bias = None if bias is None else bias.float()
            output: Tensor = self.layer(x)
            return output
        if self.recording:
            self._record(x)
        if self.conv is None:
            return F.linear(x, self.weight, bias)
        return self.conv._conv_forward(x, self.weight, bias)

    def pack(self, grid: Grid, activation_group: int | None) -> PackedLayer:
        """Returns a packed layer, without a bias."""
        rounded = self._round(grid)
        if self.conv is None:
            return PackedLinear(rounded, None, activation_group)
        return PackedConv2d(rounded, self.conv, None, activation_group)

    def error(self, grid: Grid) -> float:
        """As :attr:`LayerReport.error`."""
        matrix = packing.as_matrix(self.weight).float()
        lost = self._round(grid).values() - matrix
        if self._moments is None:
            return float(lost.norm() / matrix.norm().clamp(min=1e-30))
        ratio = self._moments.output_energy(lost) / max(self._moments.output_energy(matrix), 1e-30)
        return float(max(ratio, 0) ** 0.5)

    def report(self, layer: PackedLayer) -> LayerReport:
        error = self.error(Grid(layer.bits, layer.group_size))
        shape = tuple(self.weight.shape)
        return LayerReport(self.name, shape, self.weight.nbytes, layer.nbytes, layer.bits, error)

    def _round(self, grid: Grid) -> Rounded:
        if self.trained is not None:
            return self.trained
        if self.conv is not None and packing.is_depthwise(self.weight.shape, self.conv.groups):
            grid = replace(grid, group_size=None)
        if grid not in self._rounded:
            matrix = packing.as_matrix(self.weight)
            self._rounded[grid] = (
                round_to_grid(matrix, grid)
                if self._moments is None
                else round_compensating(matrix, grid, self._moments)
            )
        return self._rounded[grid]

    def _record(self, x: Tensor) -> None:
        fan_in = self.weight[0].numel()
        # Grouped convolutions are not calibrated: each group sees different inputs, and has few
        # weights that could compensate for each other.
        if self.trained or fan_in > _MAX_CALIBRATED_FAN_IN or (self.conv and self.conv.groups > 1):
            return
        self._moments = self._moments or Moments(fan_in)
        if self.conv is None:
            return self._moments.add(x.reshape(-1, fan_in))
        conv, images = self.conv, x.reshape(-1, *x.shape[-3:])
        mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
        for image in images.split(1):
            padded = F.pad(image, conv._reversed_padding_repeated_twice, mode)
            patches = F.unfold(padded, conv.kernel_size, conv.dilation, 0, conv.stride)[0].T
            # Subsample with an odd step, or an image of even width would give only a few of its
            # columns.
            patches = patches[:: len(patches) * len(images) // _MAX_PATCHES_PER_CALL | 1]
            self._moments.add(packing.as_matrix(patches.unflatten(1, self.weight.shape[1:])))


def float_report(name: str, weight: Tensor, reason: str) -> LayerReport:
    return LayerReport(name, tuple(weight.shape), weight.nbytes, weight.nbytes, reason=reason)

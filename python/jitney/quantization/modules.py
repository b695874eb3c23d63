"""Finds the layers of a Python module that can be packed or trained on a grid, and swaps them."""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from jitney.errors import Error
from jitney.nn import quantized as trainable
from jitney.quantization import attention, packing
from jitney.quantization.grid import Bits, Grid, Rounded
from jitney.quantization.packed import PackedLayer
from jitney.quantization.report import LayerReport
from jitney.quantization.sites import Site, float_report

_ATTENTION_REPLACEMENTS: dict[type[nn.Module], Callable[[Any], nn.Module]] = {
    nn.MultiheadAttention: attention.Attention,
    nn.TransformerEncoderLayer: attention.EncoderLayer,
    nn.TransformerEncoder: attention.Encoder,
}


def swap(root: nn.Module, change: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """Replaces each module with ``change(module)``, parents first. Shared modules stay shared."""
    done: dict[nn.Module, nn.Module] = {}

    def visit(module: nn.Module) -> nn.Module:
        if module not in done:
            done[module] = new = change(module)
            new.training = module.training
            for name, child in list(new._modules.items()):
                if child is not None and not isinstance(new, tuple(_ATTENTION_REPLACEMENTS)):
                    setattr(new, name, visit(child))
        return done[module]

    return visit(root)


def replace_attention(root: nn.Module) -> nn.Module:
    """Replaces torch's attention layers, except subclasses and hooked ones, with plain linear
    versions."""
    return swap(
        root,
        lambda m: (
            _ATTENTION_REPLACEMENTS[type(m)](m)
            if type(m) in _ATTENTION_REPLACEMENTS and not _hooked(m)
            else m
        ),
    )


def find_layers(root: nn.Module) -> tuple[dict[nn.Module, str], list[LayerReport]]:
    """Returns the layers that can be swapped, with their names, and reports on the weights that
    cannot."""
    others = {
        parameter.data_ptr(): f"{name}.{key}".lstrip(".")
        for name, module in root.named_modules()
        for key, parameter in module.named_parameters(recurse=False)
        if not _is_layer(module)
    }
    reasons: dict[nn.Module, str | None] = {}
    names = {module: name or type(root).__name__ for name, module in root.named_modules()}
    for module, obstacle in _walk(root, None):
        if _is_layer(module):
            tied = others.get(_weight_of(module).data_ptr())
            reasons[module] = reasons.get(module) or obstacle or (tied and f"tied to {tied}")

    float_layers = [float_report(names[m], _weight_of(m), why) for m, why in reasons.items() if why]
    for module, name in names.items():
        for key, parameter in module.named_parameters(recurse=False):
            if module not in reasons and parameter.dim() >= 2 and "parametrizations" not in name:
                reason = f"{type(module).__name__} cannot be quantized"
                float_layers.append(
                    float_report(f"{name}.{key}".removesuffix(".weight"), parameter, reason)
                )
    return {module: names[module] for module, why in reasons.items() if not why}, float_layers


def _walk(module: nn.Module, obstacle: str | None) -> Iterator[tuple[nn.Module, str | None]]:
    yield module, obstacle or ("it has forward hooks" if _hooked(module) else None)
    read = _weights_read_by(type(module)) if module._modules else frozenset()
    for name, child in module.named_children():
        reads = isinstance(module, tuple(_ATTENTION_REPLACEMENTS)) or name in read
        yield from _walk(child, f"{type(module).__name__} reads its weight" if reads else obstacle)


def _weights_read_by(kind: type[nn.Module]) -> frozenset[str]:
    """The children whose ``weight`` the class's forward mentions."""
    try:
        return frozenset(
            re.findall(r"self\.(\w+)[\w.\[\]]*\.weight\b", inspect.getsource(kind.forward))
        )
    except (OSError, TypeError):
        return frozenset()


def _hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _is_transposed_linear(module: nn.Module) -> bool:
    """Whether the module is GPT-2's linear layer, from Hugging Face's transformers."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def _is_layer(module: nn.Module) -> bool:
    kind = type(module)
    plain = kind.forward is nn.Linear.forward or (
        kind.forward is nn.Conv2d.forward and kind._conv_forward is nn.Conv2d._conv_forward  # type: ignore[attr-defined]
    )
    if not (plain or isinstance(module, trainable.TrainableGrid) or _is_transposed_linear(module)):
        return False
    weight = _weight_of(module)
    return not nn.parameter.is_lazy(weight) and weight.is_floating_point() and weight.numel() > 0


def _weight_of(layer: Any) -> Tensor:
    weight: Tensor = layer.weight
    return weight.T if _is_transposed_linear(layer) else weight


@torch.no_grad()
def site_of(layer: nn.Module, name: str) -> Site:
    conv = layer if isinstance(layer, nn.Conv2d) else None
    if not isinstance(layer, trainable.TrainableGrid):
        return Site(name, _weight_of(layer), conv)
    codes, scale = layer.codes_and_scale()
    scales = scale.float().cpu().expand(len(codes), 1)
    rounded = Rounded(Grid(layer.bits, None), packing.as_matrix(codes).cpu().to(torch.int8), scales)
    return Site(name, layer.effective_weight(), conv, rounded)


class SiteLayer(nn.Module):
    """Takes a layer's place during calibration and the search for widths, and runs its site."""

    def __init__(self, site: Site, bias: Tensor | None) -> None:
        super().__init__()
        self.site, self.bias = site, None if bias is None else bias.detach()

    def forward(self, input: Tensor) -> Tensor:
        return self.site.run(input, self.bias)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SiteLayer":
        return self

    def finish(self, packed: PackedLayer) -> PackedLayer:
        packed.bias = None if self.bias is None else self.bias.float()
        return packed


def prepare(model: nn.Module, bits: Bits = 8) -> nn.Module:
    """Replaces ``model``'s linear and convolution layers, in place, with layers that train on a
    grid.

    The new layers keep the old parameters. Create the optimiser afterwards, since ternary and
    attention layers add parameters. Returns the model or, if the model is itself such a layer, its
    replacement.
    """
    Grid.choose(bits)
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise Error("prepare takes a Python nn.Module; pass the model before it is scripted")
    model = replace_attention(model)
    layers, _ = find_layers(model)

    def change(layer: nn.Module) -> nn.Module:
        if layer not in layers or type(layer) not in (nn.Linear, nn.Conv2d):
            return layer
        width: dict[str, Any] = {} if bits == "ternary" else {"bits": bits}
        options: Any = width | {"bias": False, "device": "meta", "dtype": layer.weight.dtype}
        new: Any
        if isinstance(layer, nn.Conv2d):
            kind = trainable.QuantConv2d if width else trainable.TernaryConv2d
            geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups
            new = kind(
                layer.in_channels,
                layer.out_channels,
                *geometry,
                padding_mode=layer.padding_mode,
                **options,
            )
        else:
            linear = trainable.QuantLinear if width else trainable.TernaryLinear
            new = linear(layer.in_features, layer.out_features, **options)
        new.weight, new.bias = layer.weight, layer.bias
        new._add_grid(**width)
        result: nn.Module = new
        return result

    return swap(model, change)

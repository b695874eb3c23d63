"""The architectures, built from transformers' configurations and torch.nn's layers.

Nothing is downloaded. Each is sized so that one sample takes at most about 10 GFLOP.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

Inputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Architecture:
    title: str
    build: Callable[[], nn.Module]
    #: Makes random inputs for a batch size.
    inputs: Callable[[int], Inputs]


class _Call(nn.Module):
    """Gives a model a ``forward`` from tensors to one tensor, which tracing needs."""

    def __init__(self, model: nn.Module, call: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.call(self.model, *inputs)


def _logits(model: Any, x: Tensor) -> Tensor:
    return model(x).logits


def _hidden_state(model: Any, x: Tensor) -> Tensor:
    return model(x).last_hidden_state


def _masked_hidden_state(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    return model(ids, attention_mask=mask[:, None, None, :].bool()).last_hidden_state


def _next_token_logits(model: Any, ids: Tensor) -> Tensor:
    causal = torch.ones(1, 1, ids.size(1), ids.size(1), dtype=torch.bool).tril()
    return model(ids, attention_mask=causal, use_cache=False, logits_to_keep=1).logits


def _dense_detections(model: Any, image: Tensor) -> Tensor:
    """RT-DETR's scores and boxes at every position. Its decoder is left out, because it takes
    the best 300 of these, and rounding decides between near ties of random weights."""
    stages = model.backbone.model(image).feature_maps
    projected = [project(x) for project, x in zip(model.encoder_input_proj, stages, strict=True)]
    levels = model.encoder(projected).last_hidden_state
    tokens = model.enc_output(torch.cat([x.flatten(2).transpose(1, 2) for x in levels], 1))
    return torch.cat([model.enc_score_head(tokens), model.enc_bbox_head(tokens).sigmoid()], 2)


def _transformers(
    name: str, call: Callable[..., Tensor] = _logits, **settings: Any
) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import transformers  # Only filling the cache needs it.

        model_class = getattr(transformers, name)
        return _Call(model_class(model_class.config_class(**settings)), call)

    return build


def _classifier(family: str, **settings: Any) -> Callable[[], nn.Module]:
    return _transformers(f"{family}ForImageClassification", num_labels=1000, **settings)


def _efficientnet() -> nn.Module:
    b0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    model = _classifier("EfficientNet", **b0)()
    # transformers pools globally with a window larger than the image, which OpenVINO refuses.
    model.set_submodule("model.efficientnet.pooler", nn.AdaptiveAvgPool2d(1), strict=True)
    return model


class _UNet(nn.Module):
    """With batch norm and ReLU in 2-D; with instance norm and leaky ReLU in 3-D, as in nnU-Net."""

    def __init__(self, dimensions: int, channels: int, widths: list[int]) -> None:
        super().__init__()
        convolution, transposed, pool, norm, activation = {
            2: (nn.Conv2d, nn.ConvTranspose2d, nn.MaxPool2d, nn.BatchNorm2d, nn.ReLU),
            3: (nn.Conv3d, nn.ConvTranspose3d, nn.MaxPool3d, nn.InstanceNorm3d, nn.LeakyReLU),
        }[dimensions]

        def block(inputs: int, outputs: int) -> nn.Module:
            layers = nn.Sequential()
            for width in (inputs, outputs):
                layers.append(convolution(width, outputs, 3, padding=1, bias=False))
                layers.append(norm(outputs, affine=True)).append(activation(inplace=True))
            return layers

        self.stem, self.pool = block(channels, widths[0]), pool(2)
        self.encoder = nn.ModuleList(block(*pair) for pair in pairwise(widths))
        self.upsample = nn.ModuleList(transposed(*pair, 2, 2) for pair in pairwise(widths[::-1]))
        self.decoder = nn.ModuleList(block(*pair) for pair in pairwise(widths[::-1]))
        self.head = convolution(widths[0], 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for block in self.encoder:
            skips.append(x)
            x = block(self.pool(x))
        for upsample, block in zip(self.upsample, self.decoder, strict=True):
            x = block(torch.cat([skips.pop(), upsample(x)], 1))
        return self.head(x)


def _transformer_encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)


def _recurrent(layer: Callable[..., nn.Module], **settings: Any) -> Callable[[], nn.Module]:
    return lambda: _Call(layer(batch_first=True, **settings), lambda model, x: model(x)[0])


def _policy() -> nn.Module:
    return nn.Sequential(
        nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6)
    )


def _floats(*shape: int) -> Callable[[int], Inputs]:
    return lambda batch: (torch.randn(batch, *shape),)


def _image(side: int) -> Callable[[int], Inputs]:
    return _floats(3, side, side)


def _token_ids(length: int) -> Callable[[int], Inputs]:
    return lambda batch: (torch.randint(1000, 30000, (batch, length)),)


def _padded_token_ids(length: int) -> Callable[[int], Inputs]:
    """With an attention mask, whose last eighth is padding."""
    mask = (torch.arange(length) < length - length // 8).long()
    return lambda batch: (*_token_ids(length)(batch), mask.repeat(batch, 1))


_RESNET_18 = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
_WHISPER_TOKENS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")
_WIDTH_384 = {"hidden_size": 384, "intermediate_size": 1536}

ARCHITECTURES = {
    "resnet50": Architecture("ResNet-50, 224²", _classifier("ResNet"), _image(224)),
    "resnet18": Architecture("ResNet-18, 224²", _classifier("ResNet", **_RESNET_18), _image(224)),
    "mobilenetv2": Architecture("MobileNetV2, 224²", _classifier("MobileNetV2"), _image(224)),
    "efficientnet": Architecture("EfficientNet-B0, 224²", _efficientnet, _image(224)),
    "regnet": Architecture(
        "RegNetY-800MF, 224²",
        _classifier(
            "RegNet", hidden_sizes=[64, 128, 320, 768], depths=[1, 3, 8, 2], groups_width=16
        ),
        _image(224),
    ),
    "convnext": Architecture(
        "ConvNeXt-T, 224²", _classifier("ConvNext", layer_scale_init_value=0.5), _image(224)
    ),
    "rtdetr": Architecture(
        "RT-DETR-R18 without its decoder, 224²",
        _transformers(
            "RTDetrModel",
            _dense_detections,
            backbone_config={"model_type": "rt_detr_resnet", "out_indices": [2, 3, 4]} | _RESNET_18,
            encoder_in_channels=[128, 256, 512],
            hidden_expansion=0.5,
            decoder_layers=0,
            num_labels=80,
        ),
        _image(224),
    ),
    "ppocr": Architecture(
        "PP-OCRv5 mobile text detector, 480²",
        _transformers("PPOCRV5MobileDetForObjectDetection", _hidden_state),
        _image(480),
    ),
    "vit": Architecture(
        "ViT-S/16, 224²", _classifier("ViT", num_attention_heads=6, **_WIDTH_384), _image(224)
    ),
    "mobilevit": Architecture("MobileViT-S, 256²", _classifier("MobileViT"), _image(256)),
    "swin": Architecture("Swin-T, 224²", _classifier("Swin"), _image(224)),
    "minilm": Architecture(
        "MiniLM-L6, 16 tokens",
        _transformers("BertModel", _masked_hidden_state, num_hidden_layers=6, **_WIDTH_384),
        _padded_token_ids(16),
    ),
    "distilbert": Architecture(
        "DistilBERT, 64 tokens",
        _transformers("DistilBertModel", _masked_hidden_state),
        _padded_token_ids(64),
    ),
    "encoder": Architecture(
        "nn.TransformerEncoder, 4 x 256, 128 tokens", _transformer_encoder, _floats(128, 256)
    ),
    "gpt2": Architecture(
        "GPT-2, 6 layers, 64 tokens",
        _transformers("GPT2LMHeadModel", _next_token_logits, n_layer=6),
        _token_ids(64),
    ),
    "segformer": Architecture(
        "SegFormer-B0, 256²",
        _transformers("SegformerForSemanticSegmentation", num_labels=19),
        _image(256),
    ),
    "unet": Architecture(
        "U-Net, 256²", functools.partial(_UNet, 2, 3, [16, 32, 64, 128, 256]), _image(256)
    ),
    "unet3d": Architecture(
        "3-D U-Net, 32³", functools.partial(_UNet, 3, 1, [16, 32, 64, 128]), _floats(1, 32, 32, 32)
    ),
    "whisper": Architecture(
        "Whisper-tiny encoder, 10 s",
        _transformers(
            "WhisperModel",
            lambda model, x: _hidden_state(model.encoder, x),
            max_source_positions=500,
            decoder_layers=0,
            vocab_size=1,  # Keeps the unused decoder's embeddings out of the file.
            **dict.fromkeys(_WHISPER_TOKENS, 0),
        ),
        _floats(80, 1000),
    ),
    "hifigan": Architecture(
        "HiFi-GAN V2, 64 frames",
        _transformers(
            "SpeechT5HifiGan",
            lambda model, x: model(x),
            upsample_initial_channel=128,
            upsample_rates=[8, 8, 2, 2],
            upsample_kernel_sizes=[16, 16, 4, 4],
        ),
        _floats(64, 80),
    ),
    "wav2vec2": Architecture(
        "wav2vec2, 4 layers, 1 s",
        _transformers("Wav2Vec2ForCTC", num_hidden_layers=4),
        _floats(16000),
    ),
    "lstm": Architecture(
        "nn.LSTM, 2 x 256, 100 steps",
        _recurrent(nn.LSTM, input_size=80, hidden_size=256, num_layers=2),
        _floats(100, 80),
    ),
    "gru": Architecture(
        "nn.GRU, bidirectional, 128, 100 steps",
        _recurrent(nn.GRU, input_size=64, hidden_size=128, bidirectional=True),
        _floats(100, 64),
    ),
    "policy": Architecture("Policy MLP, 17-64-64-6", _policy, _floats(17)),
}

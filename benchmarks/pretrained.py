"""Pretrained models as traced files, and real inputs for them. Weights come from Hugging Face."""

import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import skimage.data
import torch
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from torch.nn import functional as F

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoTokenizer,
    logging,
)

logging.set_verbosity_error()
logging.disable_progress_bar()

MINILM, GPT = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Sequential()

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return F.relu(y + self.downsample(x), inplace=True)


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(_Residual(max(width // 2, 64), width), _Residual(width, width))
            for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)
        self.load_state_dict(
            load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        )

    def forward(self, image: Tensor) -> Tensor:
        x = F.max_pool2d(self.bn1(self.conv1(image)).relu_(), 3, 2, 1)
        scores: Tensor = self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))
        return scores


class ResNet50(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")

    def forward(self, image: Tensor) -> Tensor:
        logits: Tensor = self.model(image).logits
        return logits


class MiniLM(nn.Module):
    """Sentence embeddings: the mean of the tokens that count."""

    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(MINILM, add_pooling_layer=False)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        tokens: Tensor = self.model(ids, mask[:, None, None, :].bool()).last_hidden_state
        return (tokens * mask.unsqueeze(2)).sum(1) / mask.sum(1, keepdim=True)


class DistilGpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(GPT)

    def forward(self, ids: Tensor) -> Tensor:
        causal = torch.ones(1, 1, ids.size(1), ids.size(1), dtype=torch.bool).tril()
        logits: Tensor = self.model(ids, attention_mask=causal, use_cache=False).logits
        return logits


class DistilBert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained("distilbert/distilbert-base-uncased")

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        tokens: Tensor = self.model(ids, mask[:, None, None, :].bool()).last_hidden_state
        return tokens


class ViT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")

    def forward(self, image: Tensor) -> Tensor:
        logits: Tensor = self.model(image).logits
        return logits


def trace(make: Callable[[], nn.Module], example: tuple[Tensor, ...], path: Path) -> Path:
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.jit.trace(make().eval(), example, check_trace=False).save(str(path))
    return path


def crops(count: int) -> Tensor:
    """Normalised 224 x 224 crops of the photographs that scikit-image and scikit-learn ship."""
    names = ["astronaut", "chelsea", "coffee", "rocket"]
    photos = [getattr(skimage.data, name)() for name in names] + list(load_sample_images().images)
    photos.append(skimage.data.stereo_motorcycle()[0])
    generator, images = torch.Generator().manual_seed(0), []
    for i in range(count):
        photo = torch.tensor(photos[i % len(photos)]).permute(2, 0, 1)[None] / 255
        share, down, across = torch.rand(3, generator=generator).tolist()
        side = int(min(photo.shape[2:]) * (0.4 + 0.6 * share))
        top, left = int((photo.size(2) - side) * down), int((photo.size(3) - side) * across)
        crop = photo[..., top : top + side, left : left + side]
        images.append(F.interpolate(crop, 224, mode="bilinear", antialias=True))
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((torch.cat(images) - mean) / deviation).contiguous()


def paragraphs() -> list[str]:
    """English prose: the Python language reference, as the standard library ships it. No
    paragraph stands twice, so the first and second halves share none."""
    blocks = (" ".join(block.split()) for text in topics.values() for block in text.split("\n\n"))
    return [block for block in dict.fromkeys(blocks) if re.fullmatch(r"[A-Z][^>|=]{150,}\.", block)]


def sentences(texts: list[str], length: int = 64) -> tuple[Tensor, Tensor]:
    tokenizer: Any = AutoTokenizer.from_pretrained(MINILM)
    batch = tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt")
    return batch["input_ids"], batch["attention_mask"]


def windows(texts: list[str], count: int, length: int = 256) -> Tensor:
    tokenizer: Any = AutoTokenizer.from_pretrained(GPT)
    ids = [token for text in texts for token in tokenizer(text + "\n")["input_ids"]]
    return torch.tensor(ids[: count * length]).view(count, length)


#: For the ONNX export: each model, and its inputs for a batch size and a length.
EXPORTED: dict[str, tuple[Callable[[], nn.Module], Callable[[int, int], tuple[Tensor, ...]]]] = {
    "ResNet-18": (ResNet18, lambda b, n: (F.interpolate(crops(b), 176 + 8 * n),)),
    "MiniLM": (MiniLM, lambda b, n: sentences(paragraphs()[:b], 4 * n)),
    "DistilBERT": (DistilBert, lambda b, n: sentences(paragraphs()[:b], 4 * n)),
    "ViT": (ViT, lambda b, n: (crops(b),)),
}

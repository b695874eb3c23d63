"""Models of images, volumes and points."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from corpus.entries import conv, images, model, rows


@model(images)
def classifier() -> nn.Module:
    pooling = nn.MaxPool2d(3, 2, ceil_mode=True), nn.AdaptiveAvgPool2d((3, 3)), nn.Flatten()
    return nn.Sequential(conv(3, 8), *pooling, nn.Dropout(), nn.Linear(72, 5), nn.LogSoftmax(1))


@model(images)
class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.body, self.head = conv(3, 8, 2), conv(8, 8), nn.Linear(8, 4)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        y = self.body(x)
        y += x
        return self.head(torch.flatten(F.adaptive_avg_pool2d(y.relu_(), 1), 1))


@model(images)
class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.down, self.last = conv(3, 4), conv(4, 8), conv(8, 2)
        self.up = nn.ConvTranspose2d(8, 4, 2, 2)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.first(x)
        y = self.up(self.down(F.max_pool2d(skip, 2)))
        y = F.pad(y, [0, skip.size(3) - y.size(3), 0, skip.size(2) - y.size(2)])
        return self.last(torch.cat([skip, y], 1))


@model(images)
class Pyramid(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.levels = nn.ModuleList([conv(3, 4, 2), conv(4, 4, 2), conv(4, 4, 2)])

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        y, maps = x, []
        for level in self.levels:
            y = level(y)
            maps.append(y)
        top = F.interpolate(maps[2], size=maps[1].shape[2:], mode="nearest") + maps[1]
        top = F.interpolate(top, size=maps[0].shape[2:], mode="bilinear", align_corners=True)
        return {"out": F.interpolate(top + maps[0], size=x.shape[2:], mode="bilinear"), "aux": y}


@model(images)
class SuperResolution(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(conv(3, 6), nn.PReLU(6), nn.Conv2d(6, 12, 3, padding="same"))

    def forward(self, x: Tensor) -> Tensor:
        base = F.interpolate(x, scale_factor=2.0, mode="bicubic")
        return (F.pixel_shuffle(self.body(x), 2) + base).clamp(0, 1)


@model(images)
def style_transfer() -> nn.Module:
    return nn.Sequential(
        *(nn.ReflectionPad2d(2), nn.Conv2d(3, 4, 5, 2), nn.InstanceNorm2d(4, affine=True)),
        *(nn.LeakyReLU(0.2), nn.Upsample(scale_factor=2)),
        *(nn.Conv2d(4, 3, 3, padding=1, padding_mode="circular"), nn.Tanh()),
    )


@model(images)
class Mobile(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(conv(3, 8), nn.Hardswish(), conv(8, 8, 2, 8), nn.ReLU6())
        self.excite = nn.Sequential(
            nn.Conv2d(8, 2, 1), nn.SiLU(), nn.Conv2d(2, 8, 1), nn.Hardsigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x)
        y = y * self.excite(y.mean([2, 3], keepdim=True))
        b, c, h, w = y.shape
        return y.view(b, 2, c // 2, h, w).transpose(1, 2).contiguous().view(b, -1, h, w)


@model(lambda b, n: (images(b, n)[0].contiguous(memory_format=torch.channels_last),))
class ChannelsLast(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.norm, self.mix = conv(3, 8), nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        y = self.stem(x.contiguous(memory_format=torch.channels_last))
        return y + F.gelu(self.mix(self.norm(y.permute(0, 2, 3, 1)))).permute(0, 3, 1, 2)


@model(lambda b, n: (*images(b, n), *rows(b, n)))
class FiLM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.norm, self.condition = conv(3, 8), nn.GroupNorm(2, 8), nn.Linear(8, 16)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        scale, shift = self.condition(context)[:, :, None, None].chunk(2, 1)
        return F.mish(self.norm(self.stem(x)) * (1 + scale) + shift)


@model(lambda b, n: (*images(b, n), torch.randint(1000, (b,))))
class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.time = conv(3, 8, 2), nn.Linear(8, 8)

    def forward(self, x: Tensor, step: Tensor) -> Tensor:
        angles = step[:, None].float() * torch.exp(-math.log(1e4) * torch.arange(4.0) / 4)
        y = self.stem(x) + self.time(torch.cat([angles.sin(), angles.cos()], -1))[..., None, None]
        flat = y.flatten(2)
        weights = torch.einsum("bci,bcj->bij", flat, flat).softmax(-1)
        return y + torch.einsum("bij,bcj->bci", weights, flat).view_as(y)


@model(lambda b, n: (torch.randn(b, 8, 1, 1),))
def generator() -> nn.Module:
    first = nn.ConvTranspose2d(8, 4, 4), nn.BatchNorm2d(4), nn.ELU()
    return nn.Sequential(*first, nn.ConvTranspose2d(4, 3, 3, 2, 1, output_padding=1), nn.Sigmoid())


@model(images, traceable=False)
class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(conv(3, 8, 2), nn.Conv2d(8, 10, 3, 2))
        self.anchors = nn.Buffer(torch.tensor([[1.0, 2], [3, 1]]).view(1, 2, 1, 1, 2))

    def forward(self, x: Tensor) -> Tensor:
        raw = self.body(x)
        b, _, h, w = raw.shape
        y = raw.view(b, 2, 5, h, w).permute(0, 1, 3, 4, 2).contiguous().sigmoid()
        down, across = torch.meshgrid(torch.arange(h), torch.arange(w), indexing="ij")
        y[..., :2] = (y[..., :2] * 2 - 0.5 + torch.stack([across, down], -1)) * 4
        y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * self.anchors
        return y.view(b, -1, 5)


@model(lambda b, n: (torch.rand(3 * n, 4), torch.rand(3 * n)), traceable=False)
class Suppression(nn.Module):
    def forward(self, boxes: Tensor, scores: Tensor) -> Tensor:
        order, kept = scores.argsort(descending=True), []
        while order.numel() > 0:
            kept.append(order[0])
            distance = (boxes[order[1:]] - boxes[order[0]]).abs().amax(1)
            order = order[1:][distance > 0.4]
        return boxes[torch.stack(kept)]


@model(images)
class SpatialTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.locate = nn.Sequential(
            conv(3, 4), nn.AdaptiveMaxPool2d(2), nn.Flatten(), nn.Linear(16, 6)
        )

    def forward(self, x: Tensor) -> Tensor:
        grid = F.affine_grid(
            torch.eye(2, 3) + 0.1 * self.locate(x).view(-1, 2, 3),
            list(x.size()),
            align_corners=False,
        )
        return F.grid_sample(x, grid, align_corners=False)


@model(lambda b, n: (torch.randint(256, (b, 4 * n, 5 * n, 3), dtype=torch.uint8),))
class Preprocessing(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mean, self.stem = nn.Buffer(torch.rand(3, 1, 1)), nn.Conv2d(3, 4, 3)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        x = image.permute(0, 3, 1, 2).flip(1).float().div_(255)
        x = F.interpolate(x, (12, 12), mode="bilinear", antialias=True)[:, :, 2:10, 2:10]
        best, classes = self.stem(x - self.mean).mean([2, 3]).softmax(1).topk(2)
        return best, classes


@model(lambda b, n: (torch.randn(b, 3, 16, 16),))
class ViT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 16, 4, 4), nn.Linear(16, 5)
        self.token, self.places = (nn.Parameter(torch.randn(1, n, 16)) for n in (1, 17))
        layer = nn.TransformerEncoderLayer(
            16, 2, 32, 0.1, "gelu", batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.patches(x).flatten(2).transpose(1, 2)
        y = torch.cat([self.token.expand(x.size(0), -1, -1), y], 1) + self.places
        return self.head(self.encoder(y)[:, 0])


@model(lambda b, n: (torch.randn(b, 2 * n, 2 * n + 2, 8),))
class ShiftedWindows(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x: Tensor) -> Tensor:
        b, h, w, c = x.shape
        y = torch.roll(x, (-1, -1), (1, 2)).view(b, h // 2, 2, w // 2, 2, c).transpose(2, 3)
        q, k, v = self.qkv(y.reshape(-1, 4, c)).view(-1, 4, 3, c).unbind(2)
        y = (q @ k.mT * 0.3).softmax(-1) @ v
        return (
            y.view(b, h // 2, w // 2, 2, 2, c)
            .transpose(2, 3)
            .reshape(b, h, w, c)
            .roll((1, 1), (1, 2))
        )


@model(images)
class Patches(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        columns = F.unfold(F.local_response_norm(x, 2), 3, padding=1)
        return F.fold(columns * columns.std(1, keepdim=True), x.shape[2:], 3, padding=1)


@model(lambda b, n: (torch.randn(b, 2, n + 1, 8, 8),))
def video() -> nn.Module:
    layers = nn.Conv3d(2, 4, 3, padding=1), nn.BatchNorm3d(4), nn.ReLU(), nn.AvgPool3d(2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(4, 3))


@model(lambda b, n: (torch.randn(b, n + 3, 3),))
class PointCloud(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.edge = nn.Linear(6, 8)

    def forward(self, points: Tensor) -> Tensor:
        near = torch.cdist(points, points).topk(3, largest=False)[1]
        others = points[torch.arange(points.size(0)).view(-1, 1, 1), near]
        centres = points.unsqueeze(2).expand_as(others)
        return self.edge(torch.cat([centres, others - centres], -1)).max(2)[0].amax(1)


@model(lambda b, n: (*images(b, n), *images(b, n)))
class Siamese(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tower = nn.Sequential(conv(3, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def forward(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        a, b = F.normalize(self.tower(left)), F.normalize(self.tower(right))
        return F.cosine_similarity(a, b), F.pairwise_distance(a, -b)

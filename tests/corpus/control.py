"""Models with branches, loops, writes in place, state, and nested or scalar arguments."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from corpus.entries import model, rows, steps


@model(rows)
def regression() -> nn.Module:
    return nn.Sequential(
        nn.Linear(8, 16), nn.BatchNorm1d(16), nn.SELU(), nn.Linear(16, 1), nn.Softplus()
    )


@model(lambda b, n: (*rows(b, n), torch.randint(9, (b, 3))))
class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(9, 8) for _ in range(3))
        self.head = nn.Bilinear(6, 8, 1)

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        parts = torch.stack(
            [dense] + [table(sparse[:, i]) for i, table in enumerate(self.tables)], 1
        )
        pairs = torch.triu_indices(4, 4, 1)
        return self.head((parts @ parts.mT)[:, pairs[0], pairs[1]], dense).squeeze()


def _graph(b: int, n: int) -> tuple[Tensor, Tensor]:
    return torch.randn(n + b, 8), torch.randint(n + b, (2, 3 * n))


@model(_graph)
class GraphAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.attend = nn.Linear(8, 4), nn.Linear(8, 1)

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        x, source, target = self.project(nodes), edges[0], edges[1]
        scores = F.leaky_relu(self.attend(torch.cat([x[source], x[target]], 1)), 0.2).squeeze(1)
        top = x.new_zeros(x.size(0)).scatter_reduce(0, target, scores, "amax", include_self=False)
        weights = (scores - top[target]).exp()
        totals = torch.zeros_like(top).scatter_add_(0, target, weights)
        return torch.zeros_like(x).index_add_(
            0, target, x[source] * (weights / totals[target])[:, None]
        )


@model(_graph)
class GraphConvolution(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(8, 4)

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        adjacent = torch.eye(nodes.size(0))
        adjacent[edges[0], edges[1]] = 1.0
        scale = torch.diag(adjacent.sum(1).pow(-0.5))
        return (scale @ adjacent @ scale @ self.project(nodes)).relu()


def _tree(b: int, n: int) -> tuple[Tensor, Tensor]:
    """Each node has two earlier ones as children, or -1 for none."""
    return torch.randn(n, 8), (torch.rand(n, 2) * (torch.arange(n)[:, None] + 1)).long() - 1


@model(_tree, traceable=False)
class TreeLSTM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gates, self.forget = nn.Linear(12, 12), nn.Linear(12, 4)

    def forward(self, words: Tensor, children: Tensor) -> Tensor:
        states: list[tuple[Tensor, Tensor]] = []
        for node in range(words.size(0)):
            below, kept = torch.zeros(4), torch.zeros(4)
            for side in range(2):
                child = int(children[node, side])
                if child < 0:
                    continue
                h, c = states[child]
                below += h
                kept += self.forget(torch.cat([words[node], h])).sigmoid() * c
            i, o, u = self.gates(torch.cat([words[node], below])).chunk(3)
            memory = kept + i.sigmoid() * u.tanh()
            states.append((o.sigmoid() * memory.tanh(), memory))
        return states[-1][0]


@model(steps, traceable=False)
class Spiking(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.synapses = nn.Linear(8, 6)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        potential, spikes = torch.zeros(x.size(0), 6), []
        for step in range(x.size(1)):
            potential = 0.9 * potential + self.synapses(x[:, step])
            fired = potential > 0.5
            potential[fired] = 0.0
            spikes.append(fired.float())
        return torch.stack(spikes, 1), potential


@model(steps, traceable=False)
class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 4), nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        flat = x.reshape(-1, 8)
        weights, chosen = self.gate(flat).softmax(1).topk(2)
        y = torch.zeros_like(flat)
        for index, expert in enumerate(self.experts):
            row, place = torch.where(chosen == index)
            if row.numel() > 0:
                y[row] += expert(flat[row]) * weights[row, place, None]
        return y.view_as(x)


@model(rows, traceable=False)
class MaskedRouting(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        y, mask = torch.empty_like(x), x[:, 0] > 0
        y[mask] = self.left(x[mask])
        y[~mask] = self.right(x[~mask])
        return y


@model(rows)
class Coupling(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.shift = nn.Linear(4, 4)

    def forward(self, x: Tensor) -> Tensor:
        y = torch.empty_like(x)
        y[:, ::2] = x[:, ::2]
        y[:, 1::2] = x[:, 1::2] + self.shift(x[:, ::2])
        y[:, 0].mul_(2)
        y.view(-1, 2, 4)[:, 1].tanh_()
        return y


@model(rows, traceable=False)
class EarlyExit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def forward(self, x: Tensor) -> tuple[Tensor, int]:
        if x.abs().max() > 100:
            x = x / 255
        y = self.layers[0](x)
        if y.softmax(1).max() > 0.3:
            return y, 0
        return self.layers[1](y), 1


@model(lambda b, n: (*rows(b, n), 0.3 / n), traceable=False)
class Equilibrium(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.step = nn.Linear(8, 8)

    def forward(self, x: Tensor, tolerance: float) -> Tensor:
        z, change = torch.zeros_like(x), 1.0
        while change > tolerance:
            new = (0.5 * self.step(z) + x).tanh()
            change, z = float((new - z).norm()), new
        return z


@model(lambda b, n: (*rows(b, n), n, 1 / n, b > 2), traceable=False)
class Integrator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.field = nn.Linear(8, 8)

    def forward(self, x: Tensor, count: int, duration: float, midpoint: bool) -> Tensor:
        for _ in range(count):
            slope = self.field(x)
            if midpoint:
                slope = self.field(x + slope * (duration / count / 2))
            x = x + slope * (duration / count)
        return x


class Decision(NamedTuple):
    action: Tensor
    value: Tensor


@model(lambda b, n: ({"seen": torch.randn(b, 8), "allowed": torch.rand(b, 4) > 0.3},))
class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = nn.Linear(8, 4), nn.Linear(8, 1)

    def forward(self, world: dict[str, Tensor]) -> Decision:
        scores = self.actor(world["seen"]).masked_fill(~world["allowed"], -1e9)
        return Decision(scores.argmax(1), self.critic(world["seen"]).squeeze(-1))


@model(lambda b, n: ([*steps(b, n), *steps(b, n + 1)], torch.rand(b, 1)), traceable=False)
class Fusion(nn.Module):
    def forward(
        self,
        views: list[Tensor],
        gain: Tensor | None = None,
        mask: Tensor | None = None,
        floor: float = 0.1,
    ) -> list[Tensor]:
        pooled = [view.mean(1).clamp(min=floor) for view in views]
        if gain is not None:
            pooled = [view * gain for view in pooled]
        return pooled if mask is None else [view * mask for view in pooled]


@model(rows)
class Ensemble(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.members = nn.ModuleList(nn.Linear(8, 3) for _ in range(3))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        futures = [torch.jit.fork(member, x) for member in self.members]
        answers = torch.stack([torch.jit.wait(future) for future in futures])
        return answers.median(0)[0], answers.var(0)


@model(rows)
class Codebook(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.codes = nn.Parameter(torch.randn(6, 8))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        nearest = (
            x.pow(2).sum(1, keepdim=True) - 2 * x @ self.codes.t() + self.codes.pow(2).sum(1)
        ).argmin(1)
        return x + (F.one_hot(nearest, 6).type_as(x) @ self.codes - x).detach(), nearest


@model(rows, traceable=False)
class Smoother(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.recent, self.calls = nn.Buffer(torch.zeros(10, 8)), 0

    def forward(self, x: Tensor) -> Tensor:
        self.recent[self.calls % 10] = x.mean(0)
        self.calls += 1
        return x - self.recent.sum(0) / min(self.calls, 10)


@model(steps, traceable=False)
class CachedAttention(nn.Module):
    cache: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.cache, self.key = None, nn.Linear(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        cache = self.cache
        keys = self.key(x) if cache is None else torch.cat([cache, self.key(x)], 1)
        self.cache = keys[:, -16:]
        return F.scaled_dot_product_attention(x, keys, keys)


@model(rows)
def dynamically_quantized() -> nn.Module:
    layers = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    quantized: nn.Module = torch.ao.quantization.quantize_dynamic(layers)
    return quantized

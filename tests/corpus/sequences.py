"""Models of words, sounds and series."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from corpus.entries import lengths, model, steps, tokens, waves


@model(lambda b, n: (torch.randint(50, (n, b)), (torch.randn(2, b, 8), torch.randn(2, b, 8))))
class WordLSTM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.rnn, self.decode = nn.Embedding(50, 8), nn.LSTM(8, 8, 2), nn.Linear(8, 50)
        self.decode.weight = self.embed.weight

    def forward(
        self, words: Tensor, state: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        y, state = self.rnn(self.embed(words), state)
        return F.log_softmax(self.decode(y).view(-1, 50), 1), state


@model(tokens)
class WordGRU(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 8, padding_idx=0), nn.Linear(12, 3)
        self.rnn = nn.GRU(8, 6, 2, batch_first=True, bidirectional=True, dropout=0.2)

    def forward(self, words: Tensor) -> Tensor:
        last = self.rnn(self.embed(words))[1]
        return self.head(torch.cat([last[-2], last[-1]], 1))


@model(lambda b, n: (*tokens(b, n), lengths(b, n)))
class PackedTagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.rnn = nn.Embedding(50, 8), nn.LSTM(8, 6, bidirectional=True)

    def forward(self, words: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        y, (h, _) = self.rnn(pack_padded_sequence(self.embed(words), sizes, True, False))
        return pad_packed_sequence(y, True)[0], h


@model(steps)
class Projected(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn = nn.LSTM(8, 6, batch_first=True, bidirectional=True, proj_size=4)

    def forward(self, x: Tensor) -> Tensor:
        return self.rnn(x)[0][:, -1]


@model(lambda b, n: (torch.randint(50, (n, b)), torch.randint(50, (n + 1, b))))
class Translator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.places = nn.Embedding(50, 8), nn.Buffer(torch.randn(64, 1, 8))
        self.transformer, self.head = nn.Transformer(8, 2, 1, 1, 16), nn.Linear(8, 50)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        a = self.embed(source) * math.sqrt(8) + self.places[: source.size(0)]
        b = self.embed(target) * math.sqrt(8) + self.places[: target.size(0)]
        mask = torch.full((target.size(0), target.size(0)), float("-inf")).triu(1)
        return self.head(self.transformer(a, b, tgt_mask=mask, tgt_is_causal=True))


@model(lambda b, n: (*steps(b, n), torch.arange(n) >= lengths(b, n)[:, None]), traceable=False)
class PaddedEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
        )

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        return self.encoder(x, src_key_padding_mask=padding)


@model(lambda b, n: (*steps(b, n), *steps(b, 2 * n)))
class CrossAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, query: Tensor, memory: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.attention(query, memory, memory)


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.mlp = nn.Sequential(
            nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU("tanh"), nn.Linear(32, 16)
        )
        self.causal = nn.Buffer(torch.ones(64, 64).tril().view(1, 1, 64, 64))

    def forward(self, x: Tensor) -> Tensor:
        b, t, c = x.size()
        q, k, v = [
            y.view(b, t, 2, c // 2).transpose(1, 2) for y in self.qkv(self.norm(x)).split(16, 2)
        ]
        scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        scores = scores.masked_fill(self.causal[:, :, :t, :t] == 0, float("-inf"))
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).contiguous().view(b, t, c))
        return x + self.mlp(x)


@model(tokens)
class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.places = nn.Embedding(50, 16), nn.Embedding(64, 16)
        self.blocks, self.head = nn.Sequential(_Block(), _Block()), nn.Linear(16, 50, bias=False)

    def forward(self, words: Tensor) -> Tensor:
        assert words.size(1) <= 64, "the text is too long"
        return self.head(self.blocks(self.embed(words) + self.places(torch.arange(words.size(1)))))


@model(lambda b, n: (*tokens(b, n), n // 2 + 1), traceable=False)
class Greedy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = GPT()

    def forward(self, words: Tensor, count: int) -> Tensor:
        for _ in range(count):
            best = self.model(words[:, -8:])[:, -1].argmax(-1, keepdim=True)
            words = torch.cat([words, best], 1)
            if bool((best == 0).all()):
                break
        return words


@model(steps)
class Rotary(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.q, self.kv = nn.RMSNorm(8), nn.Linear(8, 16), nn.Linear(8, 16)

    def turn(self, x: Tensor) -> Tensor:
        angles = torch.outer(torch.arange(x.size(2)).float(), 100 ** -torch.linspace(0, 1, 2))
        even, odd = x[..., ::2], x[..., 1::2]
        turned = [
            even * angles.cos() - odd * angles.sin(),
            even * angles.sin() + odd * angles.cos(),
        ]
        return torch.stack(turned, -1).flatten(-2)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(x)
        q = self.q(y).unflatten(2, (4, 4)).transpose(1, 2)
        k, v = self.kv(y).unflatten(2, (4, 4)).transpose(1, 2).repeat_interleave(2, 1).chunk(2, 1)
        return F.scaled_dot_product_attention(self.turn(q), self.turn(k), v, is_causal=True)


@model(lambda b, n: (*steps(b, n), n + 1), traceable=False)
class AttentionDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = nn.GRUCell(16, 8), nn.Linear(8, 8)

    def forward(self, memory: Tensor, count: int) -> Tensor:
        h, last = memory.mean(1), memory.new_zeros(memory.size(0), 8)
        outputs = torch.zeros(count, memory.size(0), 8)
        for step in range(count):
            weights = torch.bmm(memory, h.unsqueeze(2)).softmax(1)
            h = self.cell(torch.cat([last, (weights * memory).sum(1)], 1), h)
            last = self.head(h)
            outputs[step] = last
        return outputs


@model(steps, traceable=False)
class BothWays(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(8, 4)

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        state: tuple[Tensor, Tensor] | None = None
        outputs: list[Tensor] = []
        for x in inputs:
            state = self.cell(x, state)
            outputs += [state[0]]
        return outputs

    def forward(self, x: Tensor) -> Tensor:
        inputs = list(x.unbind(1))
        return torch.stack(self.run(inputs), 1) + torch.stack(self.run(inputs[::-1])[::-1], 1)


@model(lambda b, n: (torch.randn(n, 5),), traceable=False)
class Viterbi(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.moves = nn.Parameter(torch.randn(5, 5))

    def forward(self, emissions: Tensor) -> tuple[float, list[int]]:
        score, trail = emissions[0], []
        for step in range(1, emissions.size(0)):
            score, source = (score[:, None] + self.moves).max(0)
            score = score + emissions[step]
            trail.append(source)
        path = [int(score.argmax())]
        while len(trail) > 0:
            path.append(int(trail.pop()[path[-1]]))
        path.reverse()
        return float(score.max()), path


@model(lambda b, n: tokens(b, n + 4))
class TextCNN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 8), nn.Linear(8, 2)
        self.filters = nn.ModuleList(nn.Conv2d(1, 4, (width, 8)) for width in (2, 3))

    def forward(self, words: Tensor) -> Tensor:
        x = self.embed(words).unsqueeze(1)
        maps = [layer(x).relu().squeeze(3) for layer in self.filters]
        return self.head(torch.cat([F.max_pool1d(y, y.size(2)).squeeze(2) for y in maps], 1))


@model(lambda b, n: (torch.randint(50, (b * n,)), torch.arange(b) * n))
class Bags(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.EmbeddingBag(50, 8), nn.Linear(8, 4)

    def forward(self, words: Tensor, offsets: Tensor) -> Tensor:
        return self.head(self.embed(words, offsets))


@model(steps)
class CausalConvolutions(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv1d(8, 16, 2, dilation=gap) for gap in (1, 2))

    def forward(self, x: Tensor) -> Tensor:
        x = x.transpose(1, 2)
        for index, layer in enumerate(self.layers):
            x = x + F.glu(layer(F.pad(x, [index + 1, 0])), 1)
        return x


@model(waves)
class Spectrogram(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.window, self.bands = nn.Buffer(torch.hann_window(32)), nn.Buffer(torch.rand(4, 17))

    def forward(self, sound: Tensor) -> Tensor:
        spectrum = torch.stft(sound, 32, 8, window=self.window, return_complex=True)
        return (self.bands @ spectrum.abs().pow(2)).clamp(min=1e-5).log10()


@model(steps)
class FourierMixer(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(x, dim=2)
        return torch.fft.irfft(spectrum * spectrum.conj(), 8, dim=2) + torch.fft.fft(x, dim=1).real

"""The LLTM: a recurrent unit like the LSTM, with no forget gate and an ELU candidate."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

State = tuple[Tensor, Tensor]


class LLTMCell(nn.Module):
    """One LLTM step. Loads the checkpoints of PyTorch's C++ extension tutorial."""

    def __init__(
        self,
        input_features: int,
        state_size: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if input_features < 0 or state_size < 1:
            raise ValueError(
                f"an LLTM of {input_features} features and state size {state_size} cannot be made; "
                "give it a state size of at least 1"
            )
        self.input_features = input_features
        self.state_size = state_size
        gates = 3 * state_size
        self.weights = nn.Parameter(
            torch.empty(gates, state_size + input_features, device=device, dtype=dtype)
        )
        zeros = torch.zeros(gates, device=device, dtype=dtype)
        if bias:
            self.bias = nn.Parameter(zeros)
        else:
            self.register_buffer("bias", zeros, persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.state_size)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, state: State | None = None) -> State:
        """Takes ``[batch, features]`` and ``(h, c)``, by default zeros. Returns the next state."""
        if state is None:
            zeros = input.new_zeros(input.size(0), self.state_size)
            state = (zeros, zeros)
        h, c = torch.ops.jitney.lltm(input, self.weights, self.bias, state[0], state[1])
        return h, c

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        bias = state_dict.get(prefix + "bias")
        if bias is not None and bias.dim() == 2:
            state_dict[prefix + "bias"] = bias.squeeze(0)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"{self.input_features}, {self.state_size}"


class LLTM(nn.Module):
    """An LLTM over whole sequences, with the arguments and results of ``torch.nn.LSTM``.

    ``cells[layer * directions + direction]`` holds the weights, in the order of the state.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if num_layers < 1:
            raise ValueError(f"num_layers is {num_layers}; it must be at least 1")
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout is {dropout}; it must be a probability, from 0 to 1")
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.num_layers = num_layers
        self.batch_first = batch_first
        self.dropout = float(dropout)
        self.bidirectional = bidirectional
        directions = 2 if bidirectional else 1
        widths = [input_size] + [directions * hidden_size] * (num_layers - 1)
        self.cells: Any = nn.ModuleList(
            LLTMCell(width, hidden_size, bias, device, dtype)
            for width in widths
            for _ in range(directions)
        )

    def forward(
        self, input: Tensor, hx: State | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """Returns the last layer's ``h`` at every step, and the last ``(h, c)`` of every cell.

        Args:
            input: ``[steps, batch, features]``, ``[batch, steps, features]`` if ``batch_first``,
                or ``[steps, features]``.
            hx: The initial ``(h, c)``, each ``[cells, batch, hidden_size]``. By default zeros.
            lengths: The number of valid steps in each sample, which may be 0. Later steps output
                zeros and leave the state unchanged, as with a packed sequence.
        """
        if not torch.jit.is_scripting() and not isinstance(input, Tensor):
            raise TypeError(
                f"LLTM takes a tensor, not a {type(input).__name__}; pass a padded one, with the "
                "lengths that pad_packed_sequence gives as lengths="
            )
        if input.dim() != 2 and input.dim() != 3:
            raise ValueError(
                f"LLTM: input has shape {list(input.shape)}; give it 2 or 3 dimensions"
            )
        batched = input.dim() == 3
        x = (input.transpose(0, 1) if self.batch_first else input) if batched else input[:, None]
        h, c = self._first_state(x, hx, batched)
        if lengths is not None:
            lengths = _checked_lengths(lengths, x)

        outputs, last_h, last_c = [], [], []
        for index, cell in enumerate(self.cells):
            backwards = self.bidirectional and index % 2 == 1
            steps = _reverse(x, lengths) if backwards else x
            hs, h_n, c_n = _run(steps, cell.weights, cell.bias, h[index], c[index], lengths)
            outputs.append(_reverse(hs, lengths) if backwards else hs)
            last_h.append(h_n)
            last_c.append(c_n)
            if backwards or not self.bidirectional:
                x = torch.cat(outputs, dim=2) if backwards else hs
                outputs.clear()
                if self.dropout > 0 and index + 1 < len(self.cells):
                    x = F.dropout(x, self.dropout, self.training)

        h, c = torch.stack(last_h), torch.stack(last_c)
        if not batched:
            return x.squeeze(1), (h.squeeze(1), c.squeeze(1))
        return x.transpose(0, 1) if self.batch_first else x, (h, c)

    def _first_state(self, x: Tensor, hx: State | None, batched: bool) -> State:
        shape = [len(self.cells), x.size(1), self.hidden_size]
        if hx is None:
            zeros = x.new_zeros(shape)
            return zeros, zeros
        h, c = hx if batched else (hx[0].unsqueeze(1), hx[1].unsqueeze(1))
        if not torch.jit.is_tracing() and (list(h.shape) != shape or list(c.shape) != shape):
            raise ValueError(
                f"LLTM: h and c have shapes {list(h.shape)} and {list(c.shape)}, expected {shape}, "
                "which is [layers * directions, batch, hidden_size]"
            )
        return h, c

    def extra_repr(self) -> str:
        return f"batch_first={self.batch_first}, dropout={self.dropout}"


def _checked_lengths(lengths: Tensor, x: Tensor) -> Tensor:
    if not torch.jit.is_scripting() and not isinstance(lengths, Tensor):
        lengths = torch.as_tensor(lengths)
    lengths = lengths.reshape(-1)
    if not torch.jit.is_tracing() and (lengths.size(0) != x.size(1) or lengths.is_floating_point()):
        raise ValueError("LLTM: lengths must hold one integer for each sample")
    lengths = lengths.to(x.device, torch.int64)
    torch._assert_async(
        ((lengths >= 0) & (lengths <= x.size(0))).all(),
        "LLTM: lengths must lie between 0 and the number of steps",
    )
    return lengths


def _reverse(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Reverses each sample's own steps, and leaves its padding at the end."""
    if lengths is None:
        return x.flip(0)
    steps = torch.arange(x.size(0), device=x.device).unsqueeze(1)
    order = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return x.gather(0, order.unsqueeze(2).expand_as(x))


def _run(
    x: Tensor, weights: Tensor, bias: Tensor, h: Tensor, c: Tensor, lengths: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    if lengths is None:
        hs, h, c = torch.ops.jitney.lltm_sequence(x, weights, bias, h, c)
        return hs, h, c
    # An extra input feature marks the padding, and its large negative weight closes the gates
    # there: a closed input gate keeps c, and a closed output gate makes h zero. No code branches on
    # the lengths, so a trace, a compiled graph or an export is valid for any lengths.
    padding = (torch.arange(x.size(0), device=x.device).unsqueeze(1) >= lengths).unsqueeze(2)
    marked = torch.cat([x.masked_fill(padding, 0.0), padding.to(x.dtype)], dim=2)
    closing = F.pad(weights, (0, 1), value=-60000.0)  # Still finite in float16.
    hs, _, c = torch.ops.jitney.lltm_sequence(marked, closing, bias, h, c)
    last = lengths.view(1, -1, 1).expand(1, -1, h.size(1))
    return hs, torch.cat([h.unsqueeze(0), hs]).gather(0, last).squeeze(0), c

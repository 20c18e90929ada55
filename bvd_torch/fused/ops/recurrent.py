"""GRU, LSTM and plain recurrent layers and cells. Each time step is a linear layer and one or two formulas."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..cpu.values import Value
from ..tracing import operation, rewrites
from .activations import sigmoid, tanh
from .arithmetic import arithmetic

State = tuple[Tensor, ...]
# From the two linear layers' results and the state, to the next state.
Cell = Callable[[Tensor, Tensor, State], State]


def _gru(x_r: Value, x_z: Value, x_n: Value, h_r: Value, h_z: Value, h_n: Value, h: Value) -> tuple[Value, ...]:
    (reset, by_r), (update, by_z) = sigmoid(x_r + h_r), sigmoid(x_z + h_z)
    new, by_n = tanh(x_n + reset * h_n)
    by_n = by_n * (1 - update)
    by_r, by_z = by_n * h_n * by_r, (h - new) * by_z
    return new + update * (h - new), by_r, by_z, by_n, by_r, by_z, by_n * reset, update


def _lstm_memory(i: Value, f: Value, g: Value, c: Value) -> tuple[Value, ...]:
    (admit, by_i), (keep, by_f), (new, by_g) = sigmoid(i), sigmoid(f), tanh(g)
    return keep * c + admit * new, new * by_i, c * by_f, admit * by_g, keep


def _lstm_output(o: Value, c: Value) -> tuple[Value, ...]:
    (show, by_o), (value, by_c) = sigmoid(o), tanh(c)
    return show * value, value * by_o, show * by_c


_next_gru, _next_memory, _next_output = (operation(partial(arithmetic, f)) for f in (_gru, _lstm_memory, _lstm_output))


def _gru_cell(of_input: Tensor, of_state: Tensor, state: State) -> State:
    return (_next_gru(*of_input.chunk(3, -1), *of_state.chunk(3, -1), *state),)


def _lstm_cell(of_input: Tensor, of_state: Tensor, state: State) -> State:
    *gates, o = (of_input + of_state).chunk(4, -1)
    memory = _next_memory(*gates, state[1])
    return _next_output(o, memory), memory


def _plain_cell(function: Callable[[Tensor], Tensor], of_input: Tensor, of_state: Tensor, _: State) -> State:
    return (function(of_input + of_state),)


def _one_step(
    cell: Cell, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    state = cell(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


def _layers(
    cell: Cell,
    input: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    x = input.transpose(0, 1) if batch_first else input
    directions = 1 + bidirectional
    count = len(params) // (num_layers * directions)
    finals = []
    for layer in range(num_layers):
        x = F.dropout(x, dropout, train) if layer else x
        sequences = []
        for direction in range(directions):
            number = layer * directions + direction
            w_ih, w_hh, *rest = params[number * count :][:count]
            b_ih, b_hh, *projection = rest if has_biases else (None, None, *rest)
            state = tuple(start[number] for start in ([hx] if isinstance(hx, Tensor) else hx))
            outputs = []
            step = -1 if direction else 1
            for of_input in F.linear(x, w_ih, b_ih).unbind()[::step]:
                state = cell(of_input, F.linear(state[0], w_hh, b_hh), state)
                state = (F.linear(state[0], *projection), *state[1:]) if projection else state
                outputs.append(state[0])
            sequences.append(torch.stack(outputs[::step]))
            finals.append(state)
        x = torch.cat(sequences, -1)
    return x.transpose(0, 1) if batch_first else x, *(torch.stack(parts) for parts in zip(*finals, strict=True))


_CELLS: dict[str, Cell] = {
    "gru": _gru_cell,
    "lstm": _lstm_cell,
    "rnn_tanh": partial(_plain_cell, torch.tanh),
    "rnn_relu": partial(_plain_cell, torch.relu),
}
for _name, _cell in _CELLS.items():
    rewrites(getattr(torch, _name))(partial(_layers, _cell))
    rewrites(getattr(torch, f"{_name}_cell"))(partial(_one_step, _cell))

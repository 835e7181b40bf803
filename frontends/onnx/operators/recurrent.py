"""RNN, GRU and LSTM. One product projects all inputs; only the recurrence runs in the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ... import tensors as T
from ...tensors import Tensor
from .registry import converts

Activation = Callable[[Tensor], Tensor]

#: Each function, and the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (lambda x: T.maximum(x, 0), ()),
    "tanh": (T.tanh, ()),
    "sigmoid": (T.sigmoid, ()),
    "softplus": (T.softplus, ()),
    "softsign": (lambda x: T.divide(x, T.add(T.absolute(x), 1)), ()),
    "affine": (lambda x, a, b: T.add(T.multiply(x, a), b), (1, 0)),
    "leakyrelu": (lambda x, a: T.where(T.less(x, 0), T.multiply(x, a), x), (0.01,)),
    "thresholdedrelu": (lambda x, a: T.where(T.greater(x, a), x, 0), (1,)),
    "scaledtanh": (lambda x, a, b: T.multiply(T.tanh(T.multiply(x, b)), a), (1, 1)),
    "hardsigmoid": (lambda x, a, b: T.clamp(T.add(T.multiply(x, a), b), 0, 1), (0.2, 0.5)),
    "elu": (lambda x, a: T.where(T.less(x, 0), T.multiply(T.MATH["expm1"](x), a), x), (1,)),
}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Those that take an alpha or a beta consume the lists in order."""
    supplies = iter(alphas), iter(betas)
    result: list[Callable[..., Tensor]] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise NotImplementedError(f"the activation {name} is not supported")
        function, defaults = _ACTIVATIONS[name.lower()]
        numbers = [
            next(supply, default) for supply, default in zip(supplies, defaults, strict=False)
        ]
        result.append(lambda x, function=function, numbers=numbers: function(x, *numbers))
    return result


@dataclass(frozen=True)
class _Cell:
    """The parameters of one direction."""

    side: int
    #: `[hidden, gates * hidden]`
    recurrence: Tensor
    bias: Tensor
    activations: list[Activation]
    clip: float | None

    def gates(self, x: Tensor) -> list[Tensor]:
        hidden = self.recurrence.shape[0]
        count = T.sizes.static(x.shape[-1] // hidden, "the number of gates")
        return T.split(x, -1, [hidden] * count)

    def recur(self, state: Tensor) -> Tensor:
        return T.add(T.matmul(state, self.recurrence), self.bias)

    def activate(self, number: int, x: Tensor) -> Tensor:
        return self.activations[number](
            x if self.clip is None else T.clamp(x, -self.clip, self.clip)
        )


def _layer(
    step: Callable[..., list[Tensor]],
    functions: Sequence[str],
    inputs: Sequence[Any],
    initial: Sequence[Tensor | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int = 0,
    layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    x, weights, recurrences, biases, lengths = inputs
    dtype, (sides, width, hidden) = x.dtype, recurrences.shape
    T.require_shape([hidden], [hidden_size or hidden], "the hidden state")
    x = T.move_axis(T.widen(x), layout, 0)
    steps, batch = x.shape[:2]
    biases = T.widen(biases) if biases else T.full([sides, 2 * width], 0, x.dtype)
    starts = [
        T.move_axis(T.widen(s), layout, 0) if s else T.full([sides, batch, hidden], 0, x.dtype)
        for s in initial
    ]
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    chosen = _activations(
        activations or [*functions] * len(backwards), activation_alpha, activation_beta
    )

    def run(side: int) -> list[Tensor]:
        def own(tensor: Tensor) -> Tensor:
            return T.select(T.widen(tensor), 0, side)

        input_bias, bias = T.split(own(biases), 0, [width, width])
        own_functions = chosen[side * len(functions) :][: len(functions)]
        cell = _Cell(side, T.permute(own(recurrences), [1, 0]), bias, own_functions, clip)
        rows = T.matmul(T.reshape(x, [steps * batch, x.shape[2]]), T.permute(own(weights), [1, 0]))
        projected = T.reshape(T.add(rows, input_bias), [steps, batch, width])

        def advance(number: Tensor, state: list[Tensor]) -> tuple[bool, list[Tensor], list[Tensor]]:
            time = T.subtract(steps - 1, number) if backwards[side] else number
            new = step(cell, T.pick(projected, time), *state)
            if lengths is None:
                return True, new, new[:1]
            is_live = T.less(time, T.along(T.cast(lengths, "int64"), 0, 2))
            kept = [T.where(is_live, *pair) for pair in zip(new, state, strict=True)]
            return True, kept, [T.where(is_live, new[0], 0)]

        state = [T.expect_shape(own(each), [batch, hidden], "an initial state") for each in starts]
        last, (history,) = T.loop(steps, None, state, advance)
        return [T.flip(history, 0) if backwards[side] else history, *last]

    history, *last = zip(*map(run, range(len(backwards))), strict=True)
    outputs = T.stack(history, 1), *(T.stack(each, layout) for each in last)
    outputs = (T.move_axis(outputs[0], 2, 0), *outputs[1:]) if layout else outputs
    return tuple(T.cast(each, dtype) for each in outputs)


@converts("RNN", options=_layer)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    h: Tensor | None,
    **options: Any,
) -> tuple[Tensor, ...]:
    def step(cell: _Cell, given: Tensor, h: Tensor) -> list[Tensor]:
        return [cell.activate(0, T.add(given, cell.recur(h)))]

    return _layer(step, ["Tanh"], [x, w, r, b, lengths], [h], **options)


@converts("GRU", options=_layer)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    h: Tensor | None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> tuple[Tensor, ...]:
    def step(cell: _Cell, given: Tensor, h: Tensor) -> list[Tensor]:
        (*from_input, candidate), (*from_state, echo) = cell.gates(given), cell.gates(cell.recur(h))
        update, reset = (
            cell.activate(0, T.add(*pair)) for pair in zip(from_input, from_state, strict=True)
        )
        if linear_before_reset:
            echo = T.multiply(reset, echo)
        else:
            matrix, bias = (cell.gates(each)[2] for each in (cell.recurrence, cell.bias))
            echo = T.add(T.matmul(T.multiply(reset, h), matrix), bias)
        new = cell.activate(1, T.add(candidate, echo))
        return [T.add(T.multiply(T.subtract(1, update), new), T.multiply(update, h))]

    return _layer(step, ["Sigmoid", "Tanh"], [x, w, r, b, lengths], [h], **options)


@converts("LSTM", options=_layer)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    h: Tensor | None,
    c: Tensor | None,
    peepholes: Tensor | None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> tuple[Tensor, ...]:
    def step(cell: _Cell, given: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        sums = cell.gates(T.add(given, cell.recur(h)))  # input, output, forget, candidate

        def gate(number: int, memory: Tensor) -> Tensor:
            if peepholes is None:
                return cell.activate(0, sums[number])
            weight = cell.gates(T.select(T.widen(peepholes), 0, cell.side))[number]
            return cell.activate(0, T.add(sums[number], T.multiply(weight, memory)))

        kept = T.subtract(1, gate(0, c)) if input_forget else gate(2, c)
        c = T.add(T.multiply(kept, c), T.multiply(gate(0, c), cell.activate(1, sums[3])))
        return [T.multiply(gate(1, c), cell.activations[2](c)), c]

    return _layer(step, ["Sigmoid", "Tanh", "Tanh"], [x, w, r, b, lengths], [h, c], **options)

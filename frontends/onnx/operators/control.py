"""Branches and loops."""

from collections.abc import Sequence
from typing import Any

import onnx

from ... import tensors as T
from ...tensors import Tensor
from ..node import Node
from .registry import converts


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    if not all(isinstance(value, Tensor) for value in values):
        raise NotImplementedError("sequences and optionals cannot pass through branches or loops")
    return list(values)


@converts("If")
def if_(
    condition: Tensor, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto, node: Node
) -> tuple[Any, ...]:
    if condition.array is not None:
        return tuple(node.call(then_branch if condition.array.item() else else_branch))
    return tuple(
        T.branch(
            condition,
            lambda: _tensors(node.call(then_branch)),
            lambda: _tensors(node.call(else_branch)),
        )
    )


@converts("Loop")
def loop(
    limit: Tensor | None,
    condition: Tensor | None,
    *state: Tensor,
    body: onnx.GraphProto,
    node: Node,
) -> tuple[Tensor, ...]:
    def step(number: Tensor, held: list[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        flag, *outputs = _tensors(node.call(body, number, T.constant(True), *held))
        return flag, outputs[: len(state)], outputs[len(state) :]

    last, stacked = T.loop(
        limit and T.reshape(limit, []),
        condition or True,
        _tensors(state),
        step,
        stacks=len(body.output) > 1 + len(state),
    )
    return *last, *stacked


@converts("Scan")
def scan(
    *inputs: Tensor,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    node: Node,
) -> tuple[Tensor, ...]:
    if node.opset < 9:
        raise NotImplementedError("the form of opset 8, with a batch axis, is not supported")
    count = len(inputs) - num_scan_inputs

    def each(tensors: Sequence[Tensor], axes: Sequence[int], directions: Sequence[int]) -> Any:
        zeros = [0] * len(tensors)
        return zip(
            tensors, axes or zeros, ([0] * flag for flag in directions or zeros), strict=True
        )

    scanned = [
        T.flip(T.move_axis(x, axis, 0), *flipped)
        for x, axis, flipped in each(inputs[count:], scan_input_axes, scan_input_directions)
    ]
    length = scanned[0].shape[0]
    T.require_shape([x.shape[0] for x in scanned], [length] * len(scanned), "the scanned axes")

    def step(number: Tensor, held: list[Tensor]) -> tuple[bool, list[Tensor], list[Tensor]]:
        outputs = _tensors(node.call(body, *held, *(T.pick(x, number) for x in scanned)))
        return True, outputs[:count], outputs[count:]

    last, stacked = T.loop(length, None, inputs[:count], step, stacks=len(body.output) > count)
    placed = each(stacked, scan_output_axes, scan_output_directions)
    return *last, *(T.move_axis(T.flip(x, *flipped), 0, axis) for x, axis, flipped in placed)

"""Matrix products. Halves accumulate in float32."""

import functools
from collections.abc import Sequence

from tvm import relax, te

from ...topi.kernel import Expr
from . import elementwise as ew
from . import sizes
from .compute import At, Elements, call, compute, over
from .creation import full
from .layout import (
    broadcast_shape,
    broadcast_to,
    diagonal,
    expect_shape,
    permute,
    reshape,
    squeeze,
    unsqueeze,
)
from .reductions import total
from .scalars import widened
from .tensor import Tensor


def matmul(a: Tensor, b: Tensor, wide: bool = False) -> Tensor:
    """As NumPy's. With `wide`, a product of halves stays in float32."""
    a, b = ew.same_type(a, b)
    if b.ndim == 1:
        return squeeze(matmul(a, unsqueeze(b, 1), wide), -1)
    if a.ndim == 1:
        return squeeze(matmul(unsqueeze(a, 0), b, wide), -2)
    if a.dtype == "bool":
        return ew.cast(matmul(ew.cast(a, "int32"), ew.cast(b, "int32")), "bool")
    if sizes.is_static(a.shape[-1]):
        b = expect_shape(b, [*b.shape[:-2], a.shape[-1], b.shape[-1]], "the right matrix")
    a = expect_shape(a, [*a.shape[:-1], b.shape[-2]], "the left matrix")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    shape, dtype = [*batch, a.shape[-2], b.shape[-1]], widened(a.dtype)

    def aligned(x: Tensor) -> Tensor:
        own = zip(x.shape[:-2], batch[len(batch) - x.ndim + 2 :], strict=True)
        return broadcast_to(x, [*(1 if n == 1 else size for n, size in own), *x.shape[-2:]])

    if a.is_empty:
        result = full(shape, 0, dtype)
    else:
        product = functools.partial(relax.op.matmul, out_dtype=dtype)
        result = call(product, shape, dtype, aligned(a), aligned(b))
    return result if wide else ew.cast(result, a.dtype)


def grouped_matmul(x: Tensor, weights: Tensor, group: Tensor) -> Tensor:
    """Row `i` of `x` times the matrix `weights[group[i]]`, for a valid `group`."""
    dtype, shape = widened(x.dtype), [x.shape[0], weights.shape[2]]
    if x.is_empty:
        return full(shape, 0, x.dtype)

    def element(at: At, x: Elements, weights: Elements, group: Elements) -> Expr:
        (row, column), (k,) = at, over(x.shape[1:])
        left, right = x(row, k.var), weights(group(row), k.var, column)
        return te.sum(left.astype(dtype) * right.astype(dtype), axis=k)

    return ew.cast(compute("grouped_matmul", shape, dtype, element, x, weights, group), x.dtype)


_Term = tuple[Tensor, list[str]]


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """One matrix product for each operand after the first, from left to right."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    texts = given.split(",")
    spare = [x.ndim - len(t.replace("...", "")) for x, t in zip(operands, texts, strict=True)]
    dots = [str(number) for number in range(max(spare))]

    def labels(text: str, count: int) -> list[str]:
        before, ellipsis, after = text.partition("...")
        return [*before, *(dots[len(dots) - count :] if ellipsis else []), *after]

    terms = [(x, labels(t, n)) for x, t, n in zip(operands, texts, spare, strict=True)]
    once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
    result = labels(wanted, len(dots)) if arrow else [*dots, *once]
    current = _without_repeats(terms[0])
    for number, term in enumerate(terms[1:], 2):
        needed = {*result, *(label for _, later in terms[number:] for label in later)}
        current = _contracted(current, _without_repeats(term), needed)
    return _arranged(_summed(current, set(result)), result)


def _without_repeats(term: _Term) -> _Term:
    x, labels = term
    if len(labels) != x.ndim:
        raise ValueError(f"{''.join(labels)!r} does not describe a tensor of rank {x.ndim}")
    for label in labels:
        axes = [axis for axis, each in enumerate(labels) if each == label][:2]
        if len(axes) == 2:
            others = [each for axis, each in enumerate(labels) if axis not in axes]
            return _without_repeats((diagonal(x, 0, *axes), [*others, label]))
    return term


def _summed(term: _Term, needed: set[str]) -> _Term:
    x, labels = term
    spent = [axis for axis, label in enumerate(labels) if label not in needed]
    return total(x, spent), [label for label in labels if label in needed]


def _arranged(term: _Term, labels: list[str]) -> Tensor:
    return permute(term[0], [term[1].index(label) for label in labels])


def _contracted(left: _Term, right: _Term, needed: set[str]) -> _Term:
    left, right = _summed(left, needed | {*right[1]}), _summed(right, needed | {*left[1]})
    batch = [label for label in left[1] if label in right[1] and label in needed]
    inner = [label for label in left[1] if label in right[1] and label not in needed]
    rows, columns = ([x for x in a[1] if x not in b[1]] for a, b in ((left, right), (right, left)))
    found = [dict(zip(labels, x.shape, strict=True)) for x, labels in (left, right)]
    size = {x: sizes.broadcast(each.get(x, 1) for each in found) for x in (*left[1], *right[1])}

    def matrices(term: _Term, *groups: list[str]) -> Tensor:
        order = [label for group in groups for label in group]
        x = broadcast_to(_arranged(term, order), [size[label] for label in order])
        return reshape(x, [sizes.product(size[label] for label in group) for group in groups])

    product = matmul(matrices(left, batch, rows, inner), matrices(right, batch, inner, columns))
    labels = [*batch, *rows, *columns]
    return reshape(product, [size[label] for label in labels]), labels

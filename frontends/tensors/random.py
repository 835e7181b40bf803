"""Random numbers: each is a hash of a seed, the number of the call and its own position."""

import math

import numpy as np
from tvm import tirx

from ...signature import RANDOM_STATE
from ...topi.kernel import Expr
from . import elementwise as ew
from .creation import arange
from .graph import current
from .layout import reshape, select
from .scalars import like, widened
from .sizes import Shape, product
from .tensor import Tensor, constant

#: SplitMix64's increment, and the shifts and multipliers of its finalizer.
_INCREMENT = 0x9E37_79B9_7F4A_7C15
_ROUNDS = (30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB), (31, 1)


def _mixed(bits: Tensor, shift: int, factor: int) -> Tensor:
    """`(bits ^ bits >> shift) * factor`, by halves: in TVM, not even unsigned integers wrap."""

    def formula(z: Expr) -> Expr:
        z = z ^ (z >> like(z, shift)) if shift else z
        mask, half = like(z, 2**32 - 1), like(z, 32)
        upper, lower = (like(z, part) for part in divmod(factor, 2**32))
        low = (z & mask) * lower
        high = (low >> half) + ((z & mask) * upper & mask) + ((z >> half) * lower & mask)
        return (high << half) | (low & mask)

    return ew.pointwise("random_bits", "uint64", formula, bits)


def _drawn(key: Tensor, counter: Tensor) -> Tensor:
    """Number `counter` of the sequence that `key` names."""
    bits = ew.bitwise_xor(key, _mixed(ew.cast(ew.add(counter, 1), "uint64"), 0, _INCREMENT))
    for shift, factor in _ROUNDS:
        bits = _mixed(bits, shift, factor)
    return bits


def _key(seed: float | None) -> Tensor:
    """Differs between calls and steps of loops; without a seed, between nodes and processes too."""
    graph = current()
    if RANDOM_STATE not in graph.own_state:
        held = graph.parameter([2], "uint64")
        first, advance = np.zeros(2, "uint64"), constant([1, 0], "uint64")
        graph.own_state[RANDOM_STATE] = held, first, lambda: ew.add(held, advance)
    calls, entropy = (select(graph.own_state[RANDOM_STATE][0], 0, field) for field in range(2))
    if seed is None:
        key = _drawn(entropy, constant(next(graph.draws), "uint64"))
    else:
        key = constant(np.array(seed, "float64").view("uint64"))
    for counter in (calls, *graph.loop_steps):
        key = _drawn(key, counter)
    return key


def _unit(key: Tensor, shape: Shape, dtype: str, digits: int) -> Tensor:
    """Multiples of 2^-digits in [0, 1)."""

    def fraction(bits: Expr) -> Expr:
        whole = (bits >> like(bits, 64 - digits)).astype("int64").astype(dtype)
        return whole * tirx.const(2.0**-digits, dtype)

    bits = _drawn(key, arange(product(shape)))
    return reshape(ew.pointwise("random_fraction", dtype, fraction, bits), shape)


_DIGITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


def uniform(shape: Shape, dtype: str, seed: float | None = None) -> Tensor:
    """In [0, 1)."""
    return ew.cast(_unit(_key(seed), shape, widened(dtype), _DIGITS[dtype]), dtype)


def normal(shape: Shape, dtype: str, seed: float | None = None) -> Tensor:
    """With mean 0 and variance 1, by the transform of Box and Muller."""
    key, wide = _key(seed), widened(dtype)
    halves = (_unit(_drawn(key, constant(n, "uint64")), shape, wide, _DIGITS[wide]) for n in (0, 1))

    def transform(u: Expr, v: Expr) -> Expr:
        return tirx.sqrt(tirx.log(like(u, 1) - u) * like(u, -2)) * tirx.cos(v * like(v, math.tau))

    return ew.pointwise("random_normal", dtype, transform, *halves)

"""Arithmetic on sizes that may be known only at run time.

A size is an int, or a polynomial in a canonical form. So `a == b` says that two sizes are equal
for every input, and costs the same however they were computed. A condition is a size of 0 or 1.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import weakref
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

#: No tensor is this long.
LARGEST_EXTENT = 2**48
#: A longer sum becomes an atom, so that no operation takes longer as a model goes on.
MOST_TERMS = 16
#: How many nested minima, maxima and quotients a proof looks into.
PROOF_DEPTH = 3

Bounds = tuple[float, float]

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Atom:
    """A symbol, or a function of sizes that is no polynomial. Equal ones are one object."""

    kind: str
    operands: tuple[Size, ...]
    bounds: Bounds
    name: str = ""
    serial: int = field(default_factory=lambda: next(_serials))

    def __str__(self) -> str:
        return self.name or self.kind


Monomial = tuple[Atom, ...]


@dataclass(frozen=True)
class Symbolic:
    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Size) -> Size:
        return _polynomial([*self.terms, *terms_of(other)])

    def __mul__(self, other: Size) -> Size:
        left, right = self.terms, terms_of(other)
        if len(left) * len(right) > MOST_TERMS and len(right) > 1:
            left, right = terms_of(_whole(self)), terms_of(_whole(other))
        return _polynomial((a + b, p * q) for a, p in left for b, q in right)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return mod(self, other)

    def __rmod__(self, other: Size) -> Size:
        return mod(other, self)

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} is not known until run time")

    def __repr__(self) -> str:
        def shown(atoms: Monomial, factor: int) -> str:
            return "*".join(map(str, atoms if atoms and factor == 1 else [factor, *atoms]))

        return " + ".join(shown(*term) for term in self.terms)


Size = int | Symbolic
Shape = Sequence[Size]

_atoms: weakref.WeakValueDictionary[object, Atom] = weakref.WeakValueDictionary()
#: The least value of some sizes, which the model has checked by now.
_floors: ContextVar[ChainMap[Size, int]] = ContextVar("floors")


def terms_of(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Symbolic) else (((), int(size)),)


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    factors: dict[Monomial, int] = defaultdict(int)
    for atoms, factor in terms:
        factors[tuple(sorted(atoms, key=lambda atom: atom.serial))] += factor
    kept = [(atoms, factor) for atoms, factor in factors.items() if factor]
    kept.sort(key=lambda term: (-len(term[0]), [atom.serial for atom in term[0]]))
    size = Symbolic(tuple(kept)) if kept and kept[0][0] else factors[()]
    return size if len(kept) <= MOST_TERMS else _whole(size)


def _whole(size: Size) -> Size:
    return _atom("whole", [size], _interval(size, {}))


def of_atom(atom: Atom) -> Symbolic:
    return Symbolic((((atom,), 1),))


def atom_of(size: Size) -> Atom | None:
    """The atom that `size` consists of, if it is no more than one."""
    (atoms, factor), *others = terms_of(size)
    return atoms[0] if len(atoms) == factor == 1 and not others else None


def _atom(kind: str, operands: Iterable[Size], limits: Bounds) -> Size:
    key = kind, tuple(operands)
    atom = _atoms.get(key) or _atoms.setdefault(key, Atom(*key, limits))
    low, high = bounds(of_atom(atom))
    return int(low) if low == high else of_atom(atom)


def _unordered(operands: Iterable[Size]) -> list[Size]:
    def order(size: Size) -> list[tuple[list[int], int]]:
        return [([atom.serial for atom in atoms], factor) for atoms, factor in terms_of(size)]

    return sorted(set(operands), key=order)


def symbol(name: str, limits: Bounds = (0, LARGEST_EXTENT)) -> Symbolic:
    return of_atom(Atom("symbol", (), limits, name))


def is_static(*sizes: Size) -> bool:
    return not any(isinstance(size, Symbolic) for size in sizes)


def static(size: Size, what: str) -> int:
    if isinstance(size, Symbolic):
        raise NotImplementedError(f"{what} must be known before run time")
    return size


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def total(sizes: Iterable[Size]) -> Size:
    return _polynomial(term for size in sizes for term in terms_of(size))


def common_factor(size: Size) -> tuple[Monomial, int]:
    """The atoms and the positive number that divide every term."""
    (first, _), *others = terms = terms_of(size)
    shared = [
        atom
        for atom in dict.fromkeys(first)
        for _ in range(min(atoms.count(atom) for atoms, _ in terms))
    ]
    return tuple(shared if others else first), math.gcd(*(factor for _, factor in terms))


def may_be_any(size: Size) -> bool:
    """Whether `size` is a number from the data or a choice among numbers, and not a measure."""
    atom = atom_of(size)
    return atom is not None and atom.kind in ("symbol", "select") and atom.bounds[0] < 0


def describe(shape: Iterable[object]) -> str:
    return f"({', '.join(map(str, shape))})"


def blanks(shape: Shape) -> str:
    """`describe`, with a `{}` for each size, for a message that is filled in at run time."""
    return describe("{}" for _ in shape)


# What can be proved.


@contextmanager
def facts() -> Iterator[None]:
    """What is assumed in this block is forgotten after it."""
    token = _floors.set(_floors.get(ChainMap()).new_child())
    try:
        yield
    finally:
        _floors.reset(token)


def assume(condition: Size) -> None:
    """Rely on `condition` from here on."""
    (atoms, _), *others = terms_of(condition)
    _raise_floor(condition, 1)
    for atom in () if others else atoms:
        _raise_floor(of_atom(atom), 1)
        if atom.kind in ("not_negative", "zero"):
            _raise_floor(atom.operands[0], 0)
        if atom.kind == "zero":
            _raise_floor(-atom.operands[0], 0)


def _normalized(size: Size) -> tuple[Size, int, int]:
    """`size` as `core * scale + offset`."""
    varying = [term for term in terms_of(size) if term[0]]
    scale = math.gcd(*(factor for _, factor in varying))
    core = Symbolic(tuple((atoms, factor // scale) for atoms, factor in varying))
    return core, scale, dict(terms_of(size)).get((), 0)


def _raise_floor(size: Size, floor: int) -> None:
    if isinstance(size, Symbolic):
        core, scale, offset = _normalized(size)
        least, known = -((offset - floor) // scale), _floors.get()
        known[core] = max(least, known.get(core, least))


def _interval(size: Size, floors: Mapping[Size, int]) -> Bounds:
    def refined(core: Size, low: float, high: float) -> Bounds:
        if not floors:
            return low, high
        return max(low, floors.get(core, low)), min(high, -floors.get(-core, -high))

    if not isinstance(size, Symbolic):
        return size, size
    core, scale, offset = _normalized(size)
    ends: list[list[float]] = []
    for atoms, factor in terms_of(core):
        corners: list[float] = [factor]
        for atom in atoms:
            limits = refined(of_atom(atom), *atom.bounds)
            corners = [a * b if a and b else 0 for a in corners for b in limits]
            corners = [min(corners), max(corners)]
        ends.append(corners)
    low, high = refined(core, *map(sum, zip(*ends, strict=True)))
    return low * scale + offset, high * scale + offset


def bounds(size: Size) -> Bounds:
    return _interval(size, _floors.get(ChainMap()))


def never_negative(size: Size, depth: int = PROOF_DEPTH) -> bool:
    low, high = bounds(size)
    if low >= 0 or high < 0 or not depth:
        return low >= 0
    for atoms, factor in terms_of(size):
        kind = atoms[0].kind if len(atoms) == 1 else ""
        if kind not in ("min", "max", "floordiv"):
            continue
        rest, (a, b) = size - of_atom(atoms[0]) * factor, atoms[0].operands
        if kind != "floordiv":
            enough = any if (kind == "max") == (factor > 0) else all
            return enough(never_negative(rest + x * factor, depth - 1) for x in (a, b))
        if isinstance(b, int):  # a - b < b * (a // b) <= a
            scaled = rest * b + (a - (b - 1) * (factor > 0)) * factor
            return never_negative(scaled + b - 1, depth - 1)
    return False


# Conditions.


def at_most(a: Size, b: Size) -> Size:
    if never_negative(b - a):
        return 1
    return 0 if never_negative(a - b - 1) else _atom("not_negative", [b - a], (0, 1))


def less(a: Size, b: Size) -> Size:
    return at_most(a + 1, b)


def equal(a: Size, b: Size) -> Size:
    below, above = at_most(a, b), at_most(b, a)
    if is_static(below) or is_static(above):
        return below * above
    return _atom("zero", _unordered([a - b, b - a])[-1:], (0, 1))


def either(a: Size, b: Size) -> Size:
    return maximum(a, b)


def fits_in_memory(shape: Shape) -> Size:
    """Whether the bytes of a tensor can be counted in 64 bits. Only data can ask for more."""
    if is_static(*shape):
        return int(math.prod(size for size in shape if isinstance(size, int)) <= LARGEST_EXTENT)
    is_bounded = all(bounds(size)[1] < math.inf for size in shape)
    return 1 if is_bounded else _atom("fits", shape, (0, 1))


# Functions that are no polynomials.


def _extreme(kind: str, a: Size, b: Size) -> Size:
    pick = min if kind == "min" else max
    for low, high in ((a, b), (b, a)):
        if never_negative(high - low):
            return low if kind == "min" else high
    low_end, high_end = map(pick, _interval(a, {}), _interval(b, {}))
    return _atom(kind, _unordered([a, b]), (low_end, high_end))


def minimum(a: Size, b: Size) -> Size:
    return _extreme("min", a, b)


def maximum(a: Size, b: Size) -> Size:
    return _extreme("max", a, b)


def clamp(size: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(size, low), high)


def select(condition: Size, a: Size, b: Size) -> Size:
    if isinstance(condition, int) or a == b:
        return b if condition == 0 else a
    lows, highs = zip(_interval(a, {}), _interval(b, {}), strict=True)
    return _atom("select", [condition, a, b], (min(lows), max(highs)))


def wrapped(index: Size, size: Size) -> Size:
    """Counts a negative index from the end."""
    return select(less(index, 0), index + size, index)


def broadcast(sizes: Iterable[Size]) -> Size:
    """The first size other than 1. Broadcasting a result with its own operands gives it again."""
    given = [size for size in sizes if size != 1]
    certain = [size for size in given if equal(size, 1) == 0]
    if certain or all(equal(size, given[0]) == 1 for size in given):
        return next(iter([*filter(is_static, certain), *certain, *given]), 1)
    leaves: list[Size] = []
    for size in given:
        atom = atom_of(size)
        leaves += atom.operands if atom and atom.kind == "broadcast" else [size]
    lows, highs = zip(*(_interval(size, {}) for size in leaves), strict=True)
    return _atom("broadcast", _unordered(leaves), (max(min(lows), 0), max(highs)))


def _divided(a: Size, b: Size) -> tuple[Size, Size]:
    """The quotient and the remainder of polynomial long division."""
    (divisor, by), *_ = terms_of(b)
    quotient: Size = 0
    for _ in range(MOST_TERMS):
        for atoms, factor in terms_of(a):
            if (
                a != 0
                and factor % by == 0
                and all(atoms.count(x) >= divisor.count(x) for x in divisor)
            ):
                rest = list(atoms)
                for atom in divisor:
                    rest.remove(atom)
                step = _polynomial([(tuple(rest), factor // by)])
                quotient, a = quotient + step, a - step * b
                break
        else:
            break
    return quotient, a


def floordiv(a: Size, b: Size) -> Size:
    """Where `b` turns out to be 0, the result is some number, and nothing traps."""
    if b == 0:
        raise ZeroDivisionError("integer division by zero")
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    whole, rest = _divided(a, b)
    if rest == 0:
        return whole
    if isinstance(b, Symbolic):
        low, high = _interval(a, {})
        is_plain = low >= 0 and _interval(b, {})[0] >= 0
        reach = max(-low, high)
        return _atom("floordiv", [a, b], (0 if is_plain else -reach, reach))
    if b < 0:
        return floordiv(-a, -b)
    offset = dict(terms_of(rest)).get((), 0) // b
    whole, rest = whole + offset, rest - offset * b
    if isinstance(rest, int):
        return whole
    low, high = (end if math.isinf(end) else end // b for end in _interval(rest, {}))
    return whole + _atom("floordiv", [rest, b], (low, high))


def mod(a: Size, b: Size) -> Size:
    rest = a - floordiv(a, b) * b
    if isinstance(rest, int):
        return rest
    if never_negative(a) and less(a, b) == 1:
        return a
    low, high = _interval(b, {})
    return _atom("mod", [a, b], (min(low + 1, 0), max(high - 1, 0)))


def truncdiv(a: Size, b: Size) -> Size:
    magnitude = floordiv(maximum(a, -a), maximum(b, -b))
    is_positive = never_negative(a) and never_negative(b)
    return (
        magnitude if is_positive else select(equal(less(a, 0), less(b, 0)), magnitude, -magnitude)
    )


def steps_between(start: Size, stop: Size, step: Size) -> Size:
    """`len(range(start, stop, step))`"""
    if isinstance(step, int):
        distance = stop - start if step > 0 else start - stop
        return maximum(floordiv(distance + abs(step) - 1, abs(step)), 0)
    return maximum(-floordiv(start - stop, step), 0)

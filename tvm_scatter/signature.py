"""What a model takes and changes: recorded on its module by a frontend, and saved with it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import tvm

_NAMES = "tvm_scatter.input_names"
_WRITES = "tvm_scatter.writes"
_STATE = "tvm_scatter.state"
_RETURNED = "tvm_scatter.returned"

#: The state of a model that draws random numbers: its calls so far, and bits that each process
#: chooses anew.
RANDOM_STATE = "tvm_scatter.random"


def annotate(
    mod: tvm.IRModule,
    input_names: Sequence[str],
    writes: Sequence[int] = (),
    state: Mapping[str, tvm.runtime.Tensor] | None = None,
    returned: Mapping[int, int] | None = None,
) -> tvm.IRModule:
    """Record the users' names for the parameters of `main`, and which of them it changes.

    The last `len(writes)` results are the new values of the parameters at those positions.
    `state` gives the first value of the trailing parameters, which callers do not pass.
    `returned` maps each result that the original model returns in the memory of a written input
    to that input's position.
    """
    return (
        mod.with_attr(_NAMES, list(input_names))
        .with_attr(_WRITES, list(writes))
        .with_attr(_STATE, dict(state or {}))
        .with_attr(_RETURNED, dict(returned or {}))
    )


def returned_inputs(mod: tvm.IRModule) -> dict[int, int]:
    recorded = dict(mod.attrs or {}).get(_RETURNED, {})
    return {int(result): int(position) for result, position in recorded.items()}


def annotations(mod: tvm.IRModule) -> tuple[list[str], list[int], dict[str, tvm.runtime.Tensor]]:
    """What `annotate` recorded; for any other module, its own names and no changes."""
    attrs = dict(mod.attrs or {})
    own_names = [each.name for each in mod["main"].params]
    names = [str(name) for name in attrs.get(_NAMES, own_names)]
    # One of TVM's passes may have bound or added parameters since.
    names = names if len(names) == len(own_names) else own_names
    state = {str(name): value for name, value in attrs.get(_STATE, {}).items()}
    return names, [int(position) for position in attrs.get(_WRITES, [])], state


@dataclass(frozen=True)
class TensorSpec:
    name: str
    #: A string is a size known only at run time; equal strings are equal sizes.
    shape: tuple[int | str, ...]
    dtype: str
    #: For an input used as an index: a size that it must stay below.
    index_limit: int | str | None = None


@dataclass(frozen=True)
class Signature:
    inputs: list[TensorSpec]
    #: The parameters after the inputs, which the model keeps between calls.
    state: list[str] = field(default_factory=list)
    #: For each trailing result, the position of the parameter that it replaces.
    writes: list[int] = field(default_factory=list)
    #: The positions of the inputs that a call may overwrite.
    donated: list[int] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_dict(saved: Mapping[str, Any]) -> "Signature":
        inputs = [TensorSpec(**{**each, "shape": tuple(each["shape"])}) for each in saved["inputs"]]
        return Signature(**{**saved, "inputs": inputs})

    def check(self, given: Sequence[tuple[Sequence[int], str]]) -> None:
        """Raise unless arrays of these shapes and types fit the inputs."""
        if len(given) != len(self.inputs):
            names = ", ".join(repr(spec.name) for spec in self.inputs)
            raise TypeError(
                f"the model takes {len(self.inputs)} inputs ({names}); got {len(given)}"
            )
        sizes: dict[str, int] = {}
        for spec, (shape, dtype) in zip(self.inputs, given, strict=True):
            if dtype != spec.dtype:
                raise TypeError(f"input {spec.name!r} must be {spec.dtype}; got {dtype}")
            expected: Sequence[int | str] = spec.shape
            if len(shape) == len(spec.shape):
                expected = [
                    sizes.setdefault(extent, size) if isinstance(extent, str) else extent
                    for extent, size in zip(spec.shape, shape, strict=True)
                ]
            if tuple(expected) != tuple(shape):
                raise ValueError(
                    f"input {spec.name!r} must have shape {tuple(expected)}; got {tuple(shape)}"
                )

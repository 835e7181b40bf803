"""The table of converters. A converter's signature says what it reads.

Positional parameters are the node's inputs, and keyword-only ones its attributes; `node` is the
node itself. An attribute that is no parameter, or is outside a `Literal`, is refused. One that
is named like an input, as axes were in early opsets, arrives in that input's place.
"""

import inspect
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar

from ... import tensors as T
from ..node import Node

#: An input that must be a constant. It arrives as a list of numbers.
Setting = list[Any] | None

#: Attributes of the first opsets that change no result.
_OBSOLETE = {"consumed_inputs", "broadcast"}

Function = TypeVar("Function", bound=Callable[..., Any])


def only(setting: Setting) -> Any:
    if setting is None or len(setting) != 1:
        raise ValueError(f"expected one number; got {setting}")
    return setting[0]


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    #: What receives the attributes that `function` takes as `**options`.
    delegate: Callable[..., Any] | None = None

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        handed_on = inspect.signature(self.delegate).parameters.values() if self.delegate else ()
        own = inspect.signature(self.function).parameters.values()
        kept = [*own, *(p for p in handed_on if p.kind is p.KEYWORD_ONLY)]
        return {p.name: p for p in kept if p.kind is not p.VAR_KEYWORD}

    @cached_property
    def inputs(self) -> list[str]:
        return [p.name for p in self.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]

    @cached_property
    def settings(self) -> dict[int, str]:
        named = enumerate(self.inputs)
        return {at: name for at, name in named if self.parameters[name].annotation == Setting}

    def choices(self, attribute: str) -> tuple[Any, ...]:
        annotation = self.parameters[attribute].annotation
        return typing.get_args(annotation) if typing.get_origin(annotation) is Literal else ()

    def refusals(self, attributes: Mapping[str, Any], inputs: list[Any]) -> Iterator[str]:
        """What can be seen to be unsupported without converting the node."""
        for name, value in attributes.items():
            if name not in self.parameters or name == "node":
                if name not in _OBSOLETE:
                    yield f"the attribute {name} is not supported"
            elif self.choices(name) and value not in self.choices(name):
                yield f"{name}={value!r} is not supported"
        is_variadic = any(p.kind is p.VAR_POSITIONAL for p in self.parameters.values())
        for at, value in enumerate(inputs):
            if value is not None and at >= len(self.inputs) and not is_variadic:
                yield f"input {at} is not supported"
            if at in self.settings and isinstance(value, T.Tensor) and value.array is None:
                yield f"{self.settings[at]} must be constant"

    def __call__(self, node: Node) -> Any:
        inputs = list(node.inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        inputs += [None] * (len(self.inputs) - len(inputs))
        keywords: dict[str, Any] = {"node": node} if "node" in self.parameters else {}
        for name, value in node.attributes.items():
            if name in self.inputs:
                inputs[self.inputs.index(name)] = T.constant(value)
            elif name in self.parameters:
                keywords[name] = value
        for at, name in self.settings.items():
            inputs[at] = inputs[at] and inputs[at].constants(name)
        return self.function(*inputs, **keywords)


#: By operator type, after "domain." for any other domain than the default.
CONVERTERS: dict[str, Converter] = {}


def converts(
    *names: str, options: Callable[..., Any] | None = None
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(names, Converter(function, options)))
        return function

    return register


def table(rows: Mapping[str, Any]) -> None:
    for name, function in rows.items():
        converts(name)(function)

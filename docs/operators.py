"""Writes operators.md from the tables of converters: `python docs/operators.py`."""

from pathlib import Path

import onnx

from tvm_scatter.frontends.onnx import functions
from tvm_scatter.frontends.onnx.operators import CONVERTERS as ONNX
from tvm_scatter.frontends.pytorch.converters import CONVERTERS as PYTORCH

PAGE = """# Supported operators

`python docs/operators.py` writes this page from the code. [ONNX](onnx.md#limits) and
[PyTorch](pytorch.md#limits) list the other limits.

## ONNX

| Operator | Attributes that it reads | Inputs that must be constant |
|---|---|---|
{rows}

These have neither attributes nor constant inputs: {plain}.

These are expanded through the function bodies of their schemas: {expanded}.

These are refused: {refused}.

## PyTorch

These ATen operators have converters. Any operator that PyTorch decomposes into them works too.

{pytorch}.
"""


def attributes(converter):
    for name, parameter in sorted(converter.parameters.items()):
        if parameter.kind is parameter.KEYWORD_ONLY and name != "node":
            choices = ", ".join(map(str, converter.choices(name)))
            yield f"`{name}` ({choices})" if choices else f"`{name}`"


def page():
    described = {
        name: (", ".join(attributes(each)), ", ".join(f"`{x}`" for x in each.settings.values()))
        for name, each in sorted(ONNX.items())
    }
    others = sorted(
        {each.name for each in onnx.defs.get_all_schemas() if not each.domain} - {*ONNX}
    )
    expanded = [x for x in others if functions.defining_schema(x, onnx.defs.onnx_opset_version())]
    families = {name.split(".")[0] for name in PYTORCH} - {"prims", "transformers"}
    return PAGE.format(
        rows="\n".join(f"| {name} | {a} | {b} |" for name, (a, b) in described.items() if a or b),
        plain=", ".join(name for name, cells in described.items() if not any(cells)),
        expanded=", ".join(expanded),
        refused=", ".join(name for name in others if name not in expanded),
        pytorch=", ".join(
            f"`{name}`" for name in sorted(families, key=lambda x: (x.strip("_"), x))
        ),
    )


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")

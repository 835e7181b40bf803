"""Converters from ONNX operators. Importing a module fills its rows of the table."""

from . import (  # noqa: F401
    arithmetic,
    contrib,
    control,
    creation,
    detection,
    indexing,
    layers,
    layout,
    quantization,
    recurrent,
    reductions,
    resizing,
    sampling,
    sequences,
    spectra,
)
from .registry import CONVERTERS

__all__ = ["CONVERTERS"]

"""Which operators PyTorch rewrites into simpler ones before conversion."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .converters import CONVERTERS, name_of
from .custom import custom_key
from .internals import get_decompositions

# PyTorch keeps these whole by default, though it has formulas for them.
_ALSO_DECOMPOSED = [
    "_euclidean_dist",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional",
    "_native_batch_norm_legit_no_training",
    "_batch_norm_with_update_functional",
    "addmv",
    "dist",
    "elu",
    "gelu",
    "grid_sampler_2d",
    "leaky_relu",
    "linalg_vector_norm",
    "native_batch_norm",
    "native_group_norm",
    "native_layer_norm",
    "reflection_pad1d",
    "reflection_pad2d",
    "reflection_pad3d",
    "tril_indices",
    "triu_indices",
    "unfold",
    "upsample_bicubic2d",
    "upsample_bilinear2d",
    "upsample_linear1d",
    "upsample_nearest1d",
    "upsample_nearest2d",
    "upsample_nearest3d",
    "upsample_trilinear3d",
]


@functools.cache
def _candidates() -> dict[Any, Callable]:
    packets = [getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED]
    return {**get_decompositions(packets), **torch.export.default_decompositions().materialize()}


def decompositions(custom_convert_map: Mapping[str, Callable] | None = None) -> dict[Any, Callable]:
    """A rule for every operator that has no converter of its own."""
    return {
        operator: rule
        for operator, rule in _candidates().items()
        if name_of(operator) not in CONVERTERS
        and not custom_key(operator, custom_convert_map or {})
    }

"""What a scatter computes, and its CPU and CUDA schedules."""

from .build import force_schedule
from .cuda import runtime  # noqa: F401  # saved CUDA models call the functions it registers
from .tensor import scatter_elements, scatter_nd

__all__ = ["force_schedule", "scatter_elements", "scatter_nd"]

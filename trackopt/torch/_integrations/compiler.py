"""Keeps `torch.compile` out of our code, which it would trace into dozens of graphs."""

from collections.abc import Callable
from typing import TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., object])


def uncompiled(function: Function) -> Function:
    """`torch.compiler.disable`, for type checkers to see through."""
    return torch.compiler.disable(function)

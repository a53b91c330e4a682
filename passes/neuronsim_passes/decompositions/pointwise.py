"""Pointwise ops that are short compositions of others."""

import torch

from .registry import borrow

aten = torch.ops.aten

borrow(aten.elu, aten.hardtanh, aten.leaky_relu)

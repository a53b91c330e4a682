"""Norms other than layer norm and softmax, which have lowerings."""

import torch

from .registry import borrow

aten = torch.ops.aten

borrow(
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
    aten.native_batch_norm,
    aten.native_group_norm,
    aten.native_layer_norm,
)

"""Conditions on a tensor's values, checked where the values are."""

import torch

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine.memory import View

from .registry import routine

aten = torch.ops.aten


def assert_true(condition: View, message: str = "an asserted tensor is zero") -> None:
    nisa.gpsimd_assert(nl.load(condition.reshape((1, 1))), message)


routine(assert_true, aten._assert_async.default, aten._assert_async.msg)

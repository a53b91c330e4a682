"""Merged steps give what the instructions give one by one, in fewer steps."""

import math

import pytest
import torch
import torch.nn.functional as F

from support import assert_same, on_device
from torch_neuronsim.machine.isa.tensor import NcMatmul
from torch_neuronsim.runtime import device
from torch_neuronsim.simulator.execute import merge
from torch_neuronsim.simulator.execute.core import Core


def matmuls_when_merged(monkeypatch, fn, *args, target, tolerance=0):
    """Also holds the merged result to the plain one, and to eager's."""
    counts, merged = [], merge.merged

    def counting(*given):
        steps = merged(*given)
        counts.append(sum(isinstance(step.instruction, NcMatmul) for step in steps))
        return steps

    monkeypatch.setattr(merge, "merged", counting)
    compiled = on_device(fn, target=target)
    for merging in (True, False):
        monkeypatch.setattr(device, "core_for", lambda target, merging=merging: Core(target, merging=merging))
        assert_same(compiled(*args), fn(*args), rtol=tolerance, atol=tolerance)
    return sum(counts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_a_transpose_of_bytes_is_one_copy(monkeypatch, dtype):
    x = (torch.randn(137, 200) * 1e6).to(dtype)
    if dtype.is_floating_point:
        x[3, 5], x[130, 150] = math.nan, -math.inf
    assert matmuls_when_merged(monkeypatch, lambda x: x.t().contiguous(), x, target="trn1") == 0


@pytest.mark.parametrize("target", ["trn1", "trn2"])
def test_the_taps_of_a_convolution_are_one_matmul(monkeypatch, target):
    def convolve(x, weight):
        return F.conv2d(x, weight.permute(3, 0, 1, 2), padding=1)

    args = torch.randn(1, 256, 5, 6), torch.randn(256, 3, 3, 256) / 50
    assert matmuls_when_merged(monkeypatch, convolve, *args, target=target, tolerance=1e-4) <= 2

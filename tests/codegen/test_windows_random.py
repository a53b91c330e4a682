"""Random convolutions, poolings and resizings, in random layouts, against eager."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from support import check, check_gradients


def tensor(pick, shape):
    """Dense, with channels last, or as every other element of a larger tensor."""
    layout = pick.randrange(4)
    if layout == 0:
        return torch.randn(shape).movedim(1, -1).contiguous().movedim(-1, 1)
    return torch.randn(*shape[:-1], 2 * shape[-1])[..., ::2] if layout == 1 else torch.randn(shape)


def sizes(pick, least):
    most = pick.choice([5, [3000, 70, 14][len(least) - 1]])
    return [size + pick.randrange(most) for size in least]


def convolution(pick, rank):
    kernel, stride, dilation = ([pick.randint(1, most) for _ in range(rank)] for most in (4, 3, 2))
    groups, channels, filters = pick.choice(
        [(1, 3, 20), (1, 130, 6), (1, 40, 150), (1, 1, 1), (2, 33, 5), (3, 4, 7), (135, 1, 1), (50, 2, 3)]
    )
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    options["padding"] = [pick.randint(0, 2) for _ in range(rank)]
    name, shape = f"conv{rank}d", (groups * filters, channels, *kernel)
    least = [gap * (taps - 1) + 1 for gap, taps in zip(dilation, kernel, strict=True)]
    if pick.random() < 0.4:
        name, shape, least = f"conv_transpose{rank}d", (groups * channels, filters, *kernel), [5] * rank
        options["output_padding"] = [pick.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    x = tensor(pick, (pick.randint(1, 3), groups * channels, *sizes(pick, least)))
    weight = tensor(pick, shape) / (channels * torch.Size(kernel).numel()) ** 0.5
    return partial(getattr(F, name), **options), x, weight, torch.randn(groups * filters)


def pooling(pick, rank):
    kernel, stride = ([pick.randint(1, most) for _ in range(rank)] for most in (5, 3))
    x = tensor(pick, (pick.randint(1, 2), pick.choice([1, 5, 70]), *sizes(pick, [2 * n for n in kernel])))
    size = [pick.randint(1, min(2 * n, 150)) for n in x.shape[2:]]
    window = {"kernel_size": kernel, "stride": stride, "ceil_mode": pick.random() < 0.5}
    window["padding"] = [pick.randint(0, n // 2) for n in kernel]
    linear, flag = ["linear", "bilinear", "trilinear"][rank - 1], pick.random() < 0.5
    choices = [
        partial(getattr(F, f"max_pool{rank}d"), dilation=pick.randint(1, 2), **window),
        partial(getattr(F, f"avg_pool{rank}d"), count_include_pad=flag, **window),
        partial(getattr(F, f"adaptive_max_pool{rank}d"), output_size=size),
        partial(getattr(F, f"adaptive_avg_pool{rank}d"), output_size=size),
        partial(F.interpolate, size=size, mode="nearest-exact" if flag else "nearest"),
        partial(F.interpolate, size=size, mode=linear, align_corners=flag),
    ]
    return pick.choice(choices), x


@pytest.mark.parametrize("make", [convolution, pooling])
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 40))])
def test_random_case_matches_eager(seed, make):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    op, *args = make(pick, pick.randint(1, 3))
    options = {"target": pick.choice(["trn1", "trn2"]), "dynamic": seed % 4 == 3, "rtol": 1e-3}
    check(lambda *tensors: op(*tensors), *args, atol=1e-4, **options)
    check_gradients(lambda *tensors: op(*tensors), *args, atol=2e-3, **options)

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from support import check, check_gradients

LINE, IMAGE, VOLUME = (2, 3, 41), (2, 70, 13, 16), (1, 3, 6, 7, 9)

CASES = {
    "max1d": (LINE, partial(F.max_pool1d, kernel_size=4, stride=3, dilation=2, ceil_mode=True)),
    "max2d": (IMAGE, partial(F.max_pool2d, kernel_size=3, stride=2, padding=1)),
    "max2d_large": ((2, 150, 120), partial(F.max_pool2d, kernel_size=[5], stride=[2], padding=[2])),
    "max2d_whole": ((1, 2, 70, 66), partial(F.max_pool2d, kernel_size=(70, 66))),
    "max3d": (VOLUME, partial(F.max_pool3d, kernel_size=(2, 3, 2), stride=(1, 2, 3), padding=1)),
    "avg1d": (LINE, partial(F.avg_pool1d, kernel_size=6, stride=4, padding=2, ceil_mode=True)),
    "avg2d": (IMAGE, partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1, count_include_pad=False)),
    "avg3d": (VOLUME, partial(F.avg_pool3d, kernel_size=2, ceil_mode=True, divisor_override=3)),
    "adaptive_avg2d": (IMAGE, partial(F.adaptive_avg_pool2d, output_size=(5, 21))),
    "adaptive_avg_large": ((1, 2, 300, 200), partial(F.adaptive_avg_pool2d, output_size=2)),
    "adaptive_avg3d": (VOLUME, partial(F.adaptive_avg_pool3d, output_size=(6, 2, 4))),
    "adaptive_max2d": (IMAGE, partial(F.adaptive_max_pool2d, output_size=(4, 7))),
    "adaptive_max3d": (VOLUME, partial(F.adaptive_max_pool3d, output_size=(2, 3, 10))),
    "nearest": (IMAGE, partial(F.interpolate, scale_factor=(2, 1.7))),
    "nearest_doubled": ((1, 2, 4, 5), partial(F.interpolate, scale_factor=(2.2, 1.15))),
    "nearest_exact": (VOLUME, partial(F.interpolate, size=(4, 15, 9), mode="nearest-exact")),
    "linear": (LINE, partial(F.interpolate, size=100, mode="linear", align_corners=True)),
    "bilinear": ((1, 3, 70, 60), partial(F.interpolate, scale_factor=2, mode="bilinear")),
    "bicubic": (IMAGE, partial(F.interpolate, size=(7, 29), mode="bicubic")),
    "trilinear": (VOLUME, partial(F.interpolate, scale_factor=1.5, mode="trilinear")),
    "area": (IMAGE, partial(F.interpolate, size=(6, 6), mode="area")),
    "smooth_bilinear": (IMAGE, partial(F.interpolate, size=(5, 20), mode="bilinear", antialias=True)),
    "smooth_bicubic": (IMAGE, partial(F.interpolate, size=(20, 5), mode="bicubic", antialias=True)),
    "unfold": (IMAGE, partial(F.unfold, kernel_size=(3, 2), dilation=(1, 2), padding=1, stride=2)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_eager(name):
    shape, fn = CASES[name]
    x = torch.randn(shape)
    check(lambda x: fn(x), x, target="trn1")
    check_gradients(lambda x: fn(x), x)


def test_indices_break_ties_and_follow_nan_as_eager_does():
    x = torch.randint(3, (2, 3, 9, 10)).float()
    x[0, 0], x[0, 1, 2:4, 3:5] = -torch.inf, torch.nan
    check(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), x, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("mode", "padding"),
    [
        ("bilinear", "zeros"),
        ("nearest", "border"),
        pytest.param("bicubic", "reflection", marks=pytest.mark.long),
    ],
)
def test_grid_sample(mode, padding):
    x, grid = torch.randn(2, 3, 5, 20), torch.randn(2, 13, 10, 2)
    check_gradients(lambda x, grid: F.grid_sample(x, grid, mode, padding, False), x, grid, atol=1e-3)


@pytest.mark.parametrize("name", ["linear", "bicubic"])
def test_gradients_with_symbolic_sizes(name):
    shape, fn = CASES[name]
    check_gradients(lambda x: fn(x), torch.randn(shape), dynamic=True)

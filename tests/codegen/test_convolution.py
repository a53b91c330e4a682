import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_neuronsim
from support import assert_same, check, check_gradients, on_device

CLOSE = {"rtol": 1e-4, "atol": 1e-4}

# The shapes of the input and of the weight, and the options.
CASES = {
    "pointwise": ((2, 130, 7, 7), (140, 130, 1, 1), {}),
    "padded": ((3, 40, 30, 31), (20, 40, 3, 3), {"padding": 1}),
    "stem": ((2, 3, 70, 66), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "patches": ((2, 3, 32, 32), (130, 3, 16, 16), {"stride": 16}),
    "only_padding": ((1, 40, 2, 2), (3, 40, 1, 1), {"stride": 7, "padding": 3}),
    "long": ((2, 5, 9000), (4, 5, 3), {"dilation": 4000, "padding": 11}),
    "long_window": ((1, 130, 300), (130, 130, 200), {"stride": 3}),
    "volume": ((2, 34, 5, 6, 7), (6, 34, 2, 3, 2), {"stride": (1, 2, 1), "padding": (1, 1, 0)}),
    "grouped": ((2, 24, 9, 8), (18, 8, 3, 2), {"groups": 3, "dilation": (2, 1), "padding": (1, 2)}),
    "depthwise": ((2, 140, 12, 9), (140, 1, 3, 3), {"groups": 140, "stride": 2, "padding": 1}),
    "small_groups": ((2, 100, 20), (150, 2, 4), {"groups": 50}),
    "transposed": ((2, 6, 20, 31), (6, 5, 4, 3), {"stride": (2, 3), "padding": 1, "output_padding": (1, 2)}),
    "transposed_gaps": (
        (2, 12, 700),
        (12, 7, 2),
        {"stride": 4, "dilation": 2, "output_padding": 0, "groups": 2},
    ),
    "transposed_depthwise": (
        (1, 4, 3, 4, 5),
        (4, 2, 3, 2, 3),
        {"stride": 2, "output_padding": 1, "groups": 4},
    ),
}


def case(name, dtype=torch.float32):
    shape, kernel, options = CASES[name]
    transposed = "output_padding" in options
    op = getattr(F, f"conv{'_transpose' * transposed}{len(shape) - 2}d")
    torch.manual_seed(0)
    x, weight = torch.randn(shape), torch.randn(kernel) / torch.Size(kernel[1:]).numel() ** 0.5
    bias = torch.randn(kernel[1] * options.get("groups", 1) if transposed else kernel[0])
    return lambda *tensors: op(*tensors, **options), x.to(dtype), weight.to(dtype), bias.to(dtype)


@pytest.mark.parametrize("name", CASES)
def test_convolution_matches_eager(name):
    check(*case(name), **CLOSE)


@pytest.mark.parametrize("name", [name for name in CASES if name != "long_window"])
def test_gradients_match_eager(name):
    check_gradients(*case(name), atol=1e-3, target="trn1")


@pytest.mark.parametrize("name", ["stem", "grouped", "depthwise", "transposed"])
def test_nan_and_inf_reach_only_the_windows_that_hold_them(name):
    fn, x, weight, bias = case(name)
    x[0, 1, 0, 0], x[1, 2, -1, -1] = torch.nan, torch.inf
    check(fn, x.contiguous(memory_format=torch.channels_last), weight, bias, target="trn1", **CLOSE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rounds_once(dtype):
    fn, *args = case("padded", dtype)
    assert_same(on_device(fn)(*args), fn(*(each.float() for each in args)).to(dtype))


@pytest.mark.parametrize("name", ["stem", "depthwise"])
def test_auto_cast_narrows_the_operands(name):
    fn, x, weight, bias = case(name)
    want = fn(x.bfloat16().float(), weight.bfloat16().float(), bias)
    assert_same(on_device(fn, auto_cast="matmult")(x, weight, bias), want, **CLOSE)


def test_batch_norm_residual_and_relu_share_the_kernel():
    block = nn.Sequential(nn.Conv2d(40, 40, 3, padding=1), nn.BatchNorm2d(40)).eval()
    block[1].running_mean.normal_()
    with torch.no_grad():
        assert check(lambda x: (block(x) + x).relu(), torch.randn(2, 40, 9, 9), **CLOSE)["kernels"] == 1


def test_one_graph_trains_on_images_of_any_size():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, 2, 1), nn.MaxPool2d(2), nn.Upsample(scale_factor=2), nn.ConvTranspose2d(4, 2, 2, 2)
    )
    run, before = on_device(model, dynamic=True), torch_neuronsim.stats()["graphs_compiled"]
    for shape in [(2, 3, 17, 20), (4, 3, 30, 23)]:
        x = torch.randn(shape)
        got, want = (torch.autograd.grad(f(x).square().mean(), model.parameters()) for f in (run, model))
        assert_same(got, want, **CLOSE)
    assert torch_neuronsim.stats()["graphs_compiled"] - before == 2

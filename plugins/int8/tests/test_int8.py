import pytest
import torch
from neuronsim_int8 import int8_linear, quantize
from torch import nn


@pytest.mark.parametrize("target", ["trn1", "trn2"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "bias", "dtype"),
    [
        (1, 64, 48, (48,), torch.float32),
        (130, 300, 700, (), torch.bfloat16),
        (9, 129, 1, (9, 1), torch.float32),
        (3, 1100, 1700, (1700,), torch.float32),
        (5, 40, 513, (5, 513), torch.float16),
    ],
)
def test_the_kernel_equals_the_op_and_takes_what_follows(
    neuronsim, target, rows, inputs, outputs, bias, dtype
):
    x, weight = torch.randn(rows, inputs, dtype=dtype), torch.randn(inputs, outputs) / inputs
    model = neuronsim.compile(
        lambda bias, *args: (int8_linear(*args) + bias).relu(), plugins=["int8"], target=target
    )
    model.assert_equals_eager(torch.randn(bias, dtype=dtype), x, *quantize(weight))
    model.assert_no_host_ops()
    model.assert_max_kernels(1)


@torch.no_grad()
def test_installing_it_changes_nothing(neuronsim):
    neuronsim.compile(nn.Linear(64, 48)).assert_equals_eager(torch.randn(5, 64))


@pytest.mark.parametrize("auto_cast", ["none", "matmult"])
@torch.no_grad()
def test_a_layer_reads_a_quarter_of_the_bytes(neuronsim, auto_cast):
    layer, x = nn.Linear(512, 512), torch.randn(1, 512).bfloat16().float()
    layer.weight[3] = 0
    model = neuronsim.compile(layer, plugins=["int8"], auto_cast=auto_cast)
    for _ in range(2):
        torch.testing.assert_close(
            model(x), int8_linear(x, *quantize(layer.weight.t())) + layer.bias, rtol=0, atol=1e-4
        )
        layer.weight.data.mul_(-2)
    model.assert_no_host_ops()
    assert model.profiles[0].summary()["hbm_read_bytes"] < 0.26 * layer.weight.nbytes


def test_levels_are_within_half_a_step():
    weight = torch.randn(40, 30) * torch.logspace(-6, 6, 30)
    levels, scales = quantize(weight)
    assert ((levels * scales.float() - weight).abs() <= scales.float() * 0.5001).all()


def test_conformance(neuronsim):
    neuronsim.check_pass("int8", rtol=2e-2, atol=2e-2)

"""Auto-cast gives what eager gives on operands that were rounded by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_neuronsim
from support import assert_same, on_device

# For values well inside their ranges, these dtypes of torch round as the chip's do.
LIKE = {"bf16": torch.bfloat16, "fp16": torch.float16, "tf32": torch.float16, "fp8_e4m3": torch.float8_e4m3fn}


def run(fn, *args, **options):
    torch.compiler.reset()
    with torch.no_grad(), torch_neuronsim.profile() as profile:
        return on_device(fn, **options)(*args), profile.summary()


@pytest.mark.parametrize("target", ["trn1", "trn2"])
@pytest.mark.parametrize("kind", LIKE)
def test_matmult_narrows_only_what_is_multiplied(kind, target):
    layer, x = nn.Linear(200, 150), torch.randn(130, 200)
    nn.init.normal_(layer.weight)

    def rounded(tensor):
        return tensor.to(LIKE[kind]).float()

    got, _ = run(lambda x: layer(x * 2) * 1.1, x, auto_cast="matmult", auto_cast_type=kind, target=target)
    assert_same(got, F.linear(rounded(x * 2), rounded(layer.weight), layer.bias) * 1.1, rtol=1e-5, atol=1e-4)
    assert not torch.allclose(got, layer(x * 2) * 1.1, rtol=1e-5, atol=1e-4)


def test_all_narrows_intermediates_and_keeps_the_outputs_dtype():
    x = torch.randn(9, 40)
    got, _ = run(lambda x: (x * 1.1).exp(), x, auto_cast="all")
    assert_same(got, (x * 1.1).bfloat16().float().exp())


def test_all_keeps_an_ops_partial_sums_in_range():
    x = torch.randn(300, 900) + 3
    got, _ = run(lambda x: x.mean(), x, auto_cast="all", auto_cast_type="fp16")
    assert_same(got, x.mean())


def test_all_does_not_move_the_places_that_an_op_samples():
    def sample(image, grid):
        return F.grid_sample(image, grid, align_corners=False)

    args = torch.randn(1, 2, 4, 700), torch.rand(1, 5, 9, 2) * 2 - 1
    assert_same(run(sample, *args, auto_cast="all")[0], sample(*args), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", ["bf16", "fp16"])
@pytest.mark.parametrize("lowest", [float, torch.tensor])
def test_all_leaves_a_row_of_padding_finite(kind, lowest):
    def attend(x, keep):
        mask = torch.where(keep, 0.0, lowest(torch.finfo(torch.float32).min))
        return (x @ x.mT + mask).softmax(-1) @ x

    args = torch.randn(9, 5) / 2, torch.ones(9, 9, dtype=torch.bool).tril(-2)
    got, _ = run(attend, *args, auto_cast="all", auto_cast_type=kind)
    assert_same(got, attend(*args), rtol=0.02, atol=0.02)


def test_the_chips_fp8_overflows_above_240():
    got, _ = run(
        torch.mm,
        torch.tensor([[240.0], [300.0]]),
        torch.ones(1, 2),
        auto_cast="matmult",
        auto_cast_type="fp8_e4m3",
    )
    assert got[:, 0].tolist() == [240, torch.inf]


def test_narrowing_saves_time_and_weights():
    layer, x = nn.Linear(1024, 1024, bias=False), torch.randn(512, 1024)
    wide, narrow = (run(layer, x, auto_cast=mode)[1] for mode in ("none", "matmult"))
    assert narrow["device_time_s"] < 0.7 * wide["device_time_s"]
    assert 2 * narrow["hbm_bytes"]["weights"] == wide["hbm_bytes"]["weights"] == layer.weight.nbytes


def test_stochastic_rounding_is_unbiased_and_follows_its_seed(monkeypatch):
    monkeypatch.setenv("NEURON_RT_STOCHASTIC_ROUNDING_EN", "1")
    x = torch.full((100, 1000), 1 + 2.0**-9)
    first, again, other = (
        run(lambda x: x.bfloat16(), x, stochastic_rounding_seed=seed)[0] for seed in (1, 1, 2)
    )
    assert first.unique().tolist() == [1, 1 + 2.0**-7]
    assert (first > 1).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize("kind", ["bf16", "fp16"])
def test_a_saturated_infinity_stays_in_its_row(kind):
    x, weight = torch.randn(128, 128), torch.randn(128, 128) / 128
    x[3, 5] = torch.inf
    flags = f"--target=trn1 --auto-cast=matmult --auto-cast-type={kind}"
    assert run(torch.mm, x, weight, compiler_args=flags)[0].isnan().any(1).sum() > 1
    got, _ = run(torch.mm, x, weight, compiler_args=f"{flags} --enable-saturate-infinity")
    largest = torch.finfo(LIKE[kind]).max
    want = x.clamp(max=largest).to(LIKE[kind]).float() @ weight.to(LIKE[kind]).float()
    assert_same(got, want, rtol=1e-5, atol=1e-4)


def test_attention_saturates_too():
    query, key = torch.randn(2, 1, 1, 64, 64)
    key[..., 5] = 0
    want = F.scaled_dot_product_attention(query, key, key)
    query[0, 0, 0, 5] = torch.inf
    options = {"target": "trn1", "auto_cast": "matmult", "saturate_infinity": True}
    got, _ = run(F.scaled_dot_product_attention, query, key, key, **options)
    assert_same(got, want, rtol=0, atol=2e-2)

import pytest
import torch

from support import check


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.int64, torch.bool])
@pytest.mark.parametrize("shape", [(130, 18), (3, 5, 33), (2, 9001), (40, 70, 64)])
def test_every_second_or_third_column(shape, dtype):
    x = (torch.randn(shape) * 2**26).to(dtype)
    check(lambda x: (x[..., :-1:2] == x[..., 1::2], x[1:, ..., 2::3].clone(), x[..., 1::2].amax(-1)), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.bool])
@pytest.mark.parametrize("shape", [(130, 18), (3, 5, 34), (2, 9000)])
def test_a_write_leaves_the_columns_between(shape, dtype):
    def write(x, y, z):
        x[..., 1::2] = y[..., ::2]
        z[..., ::2] = y[..., :1]
        return torch.stack([x, y.to(x.dtype)], -1)

    check(write, (torch.randn(shape) * 2**26).to(dtype), torch.randn(shape) * 9, torch.randn(shape).to(dtype))


def test_they_cost_about_what_their_rows_do():
    x = torch.randn(512, 2048).bfloat16()
    pairs, halves = (
        check(gate, x)["device_time_s"]
        for gate in (lambda x: x[:, ::2] * x[:, 1::2], lambda x: x[:, :1024] * x[:, 1024:])
    )
    assert pairs < 2 * halves

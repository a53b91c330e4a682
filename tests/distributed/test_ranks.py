"""Collectives between ranks in one process, and two cores that share a rank's work."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_neuronsim
from support import assert_same, check, on_device
from torch_neuronsim import ProgramError
from torch_neuronsim.compiler.collectives import all_gather, all_reduce, group_rank, reduce_scatter
from torch_neuronsim.runtime.ranks import run_ranks

PAIRS = [0, 2, 1, 3], 2


def exchanges(x):
    kept = x * 2
    summed, largest = all_reduce(kept.t(), "add", *PAIRS), all_reduce(x, "maximum", *PAIRS)
    return (
        summed.t() + kept,
        largest,
        all_gather(x, *PAIRS),
        reduce_scatter(x, "add", *PAIRS),
        group_rank(*PAIRS) + 0,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_collectives_give_exact_values_within_each_group(dtype):
    parts = (torch.randn(4, 6, 130) * 2**55).to(dtype)
    compiled = on_device(exchanges)
    torch_neuronsim.estimate(exchanges, (parts[0],))
    with torch_neuronsim.profile() as profile:
        results = run_ranks(lambda rank: compiled(parts[rank]), range(4))
    for rank, got in enumerate(results):
        a, b = parts[rank % 2], parts[rank % 2 + 2]
        place = torch.tensor(rank // 2, dtype=torch.int32)
        want = (
            a * 2 + b * 2 + parts[rank] * 2,
            a.maximum(b),
            torch.cat([a, b]),
            (a + b).chunk(2)[place],
            place,
        )
        assert_same(got, want, rtol=0, atol=0)
    assert profile.summary() == torch_neuronsim.estimate(exchanges, (parts[0],)).summary()


def test_a_failed_or_absent_rank_stops_the_others():
    def work(rank):
        if rank == 1:
            raise KeyError("rank 1")
        return all_reduce(torch.ones(2), "add", [0, 1, 2], 3)

    with pytest.raises(KeyError, match="rank 1"):
        run_ranks(work, range(3))
    with pytest.raises(ProgramError, match=r"ranks \[2\] never reach"):
        run_ranks(lambda _: all_reduce(torch.ones(2), "add", [0, 1, 2], 3), range(2))
    with pytest.raises(ProgramError, match="others of its group"):
        run_ranks(lambda rank: all_reduce(torch.ones(rank + 1), "add", [0, 1], 2), range(2))
    with pytest.raises(ProgramError, match="one rank alone"):
        on_device(lambda x: all_reduce(x, "add", [0, 1], 2))(torch.ones(2))


def test_a_large_all_reduce_takes_the_time_that_aws_measured():
    x = torch.empty(2**28, device="meta")
    profile = torch_neuronsim.estimate(
        lambda x: all_reduce(x, "add", [0, 1], 2), (x,), options={"target": "trn1"}
    )
    assert profile.summary()["device_time_s"] == pytest.approx(18.93e-3, rel=0.05)


def test_two_cores_share_the_work_of_a_rank():
    first, second = nn.Linear(1024, 2100), nn.Linear(2100, 1024)

    def block(x):
        heads = F.layer_norm(second(F.gelu(first(x))) + x, (1024,)).view(1, -1, 8, 128).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    x = torch.randn(500, 1024)
    with torch.no_grad():
        one, two = (check(block, x, rtol=1e-4, atol=1e-4, logical_nc_config=cores) for cores in (1, 2))
    assert two["matmul_flops"] == one["matmul_flops"]
    assert 0.5 <= two["device_time_s"] / one["device_time_s"] < 0.7
    with pytest.raises(Exception, match="trn1 has no logical cores"):
        check(torch.neg, x, logical_nc_config=2, target="trn1")

import pytest
import torch
import torch.nn.functional as F

import torch_neuronsim
from support import assert_same, check, on_device

EXPERTS, K = 8, 3


def whole(*shape):
    return torch.randint(-2, 3, shape).bfloat16()


def routed(x, scores, weights, bias, between=lambda rows: rows):
    ids, order = scores.topk(K).indices.reshape(-1).sort()
    ends = ids.float().histc(EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
    rows = between(F.grouped_mm(x[order // K], weights.mT, offs=ends) + bias[ids])
    return torch.empty_like(rows).index_copy_(0, order, rows)


def arguments(tokens):
    return whole(tokens, 16), torch.randn(tokens, EXPERTS), whole(EXPERTS, 8, 16), whole(EXPERTS, 8)


def kernels(fn, *args, **options):
    """The source of those that run, once the result has been found equal to eager's."""
    check(fn, *args, rtol=0, atol=0, **options)
    torch.compiler.reset()
    return str(torch_neuronsim.explain(fn, args))


@pytest.mark.parametrize(("tokens", "dynamic"), [(5, False), (200, False), (1500, False), (5, True)])
def test_tokens_are_sorted_by_counting(tokens, dynamic):
    assert "sort_keys" not in kernels(routed, *arguments(tokens), dynamic=dynamic)


def test_one_token_is_not_sorted():
    found = kernels(routed, *arguments(1))
    assert "indexed_bmm" in found
    assert "row_blocks" not in found


@pytest.mark.parametrize(
    "between",
    [
        lambda rows: rows.cumsum(0),
        lambda rows: rows * torch.arange(K)[:, None],
        lambda rows: rows - rows[:1],
        lambda rows: rows.flip(0),
    ],
)
def test_one_token_is_sorted_where_the_order_shows(between):
    x, _, weights, bias = arguments(1)
    scores = torch.arange(EXPERTS).float()[None]
    assert "indexed_bmm" not in kernels(lambda *given: routed(*given, between), x, scores, weights, bias)


def test_a_run_takes_the_time_of_its_own_routing():
    run, x, weights = on_device(F.grouped_mm), whole(16, 256), whole(16, 256, 256)

    def summary(offs):
        with torch_neuronsim.profile() as profile:
            run(x, weights, offs=offs.int())
        return profile.summary()

    one, every = summary(torch.full((16,), 16)), summary(torch.arange(1, 17))
    assert every["matmul_flops"] == 16 * one["matmul_flops"]
    assert every["device_time_s"] > 1.5 * one["device_time_s"]
    assert "assumptions" not in every


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w, ids: torch.bmm(x, w[ids]),
        lambda x, w, ids: torch.bmm(x, w[ids].mT),
        lambda x, w, ids: torch.bmm(w[ids], x.mT),
        lambda x, w, ids: torch.bmm(w[ids].mT, x.mT),
    ],
)
def test_gathered_matrices_are_read_where_they_lie(product):
    x, weights = whole(3, 2, 128), whole(4, 128, 128)
    assert "indexed_bmm" in kernels(product, x, weights, torch.tensor([3, -4, 3]))


def test_a_gathered_matrix_must_exist():
    with pytest.raises(IndexError, match="out of range"):
        on_device(lambda x, w, ids: x @ w[ids])(whole(1, 2, 128), whole(4, 128, 128), torch.tensor([4]))


@pytest.mark.parametrize("keepdim", [False, True])
def test_a_sum_over_a_short_outer_axis_transposes_nothing(keepdim):
    def weigh(rows, weights):
        return (rows * weights[..., None]).sum(1, keepdim=keepdim)

    rows, weights = whole(20, 4, 136), whole(20, 4)
    assert check(weigh, rows, weights, rtol=0, atol=0)["engine_active_s"]["tensor"] == 0
    assert_same(on_device(lambda x: x.sum(-2), dynamic=True)(rows), rows.sum(-2))

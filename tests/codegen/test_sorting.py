import pytest
import torch

from support import assert_same, check, check_gradients, on_device


def awkward(*shape, dtype=torch.float32):
    """Many ties, and the ends of the dtype's range."""
    x = torch.randint(-20, 20, shape).to(dtype)
    if dtype.is_floating_point:
        special = [torch.nan, -torch.nan, torch.inf, -torch.inf, -0.0, torch.finfo(dtype).min, -1e-45]
    elif dtype is torch.bool:
        return torch.rand(shape) < 0.5
    else:
        most = torch.iinfo(dtype).max
        special = [torch.iinfo(dtype).min, most, most - 1, most >> 31, most >> 32]
    picks = torch.tensor(special, dtype=dtype)[torch.randint(len(special), shape)]
    return torch.where(torch.rand(shape) < 0.3, picks, x)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.bool, torch.uint8, torch.int32, torch.int64]
)
def test_sort_is_stable_in_both_directions(dtype):
    def sorts(x):
        return x.sort(stable=True), x.sort(dim=0, descending=True, stable=True)

    check(sorts, awkward(13, 37, dtype=dtype), target="trn1")


def test_one_graph_sorts_any_length():
    compiled = on_device(lambda x: x.sort(stable=True), dynamic=True)
    for count, shape in enumerate([(4, 9), (3, 2), (300, 3), (2, 64), (2, 129), (3, 513), (2, 5000)]):
        x = awkward(*shape)
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            assert_same(compiled(x), x.sort(stable=True))


def test_strides_scalars_and_empty_rows():
    def edges(x, scalar):
        return (
            *x.t().sort(),
            *x.t().topk(2, 0),
            *x.topk(2, 0, largest=False),
            *x[:, :1].sort(),
            *x[:, :0].sort(),
            *x.topk(0),
            *x[:1].expand(3, -1).topk(2),
            *scalar.sort(),
            *scalar.topk(1),
            *scalar.median(0),
            *scalar.cummax(0),
        )

    args = torch.randn(4, 5), torch.tensor(2.0)
    got, want = on_device(edges)(*args), edges(*args)
    assert_same(got, want)
    assert [x.stride() for x in got if x.numel() > 4] == [x.stride() for x in want if x.numel() > 4]


@pytest.mark.parametrize(
    ("shape", "k", "dtype", "largest"),
    [
        ((200, 5), 5, torch.float32, True),
        ((3, 40), 39, torch.bfloat16, True),
        ((2, 50_000), 50, torch.float32, True),
        ((2, 400), 300, torch.float32, True),
        ((2, 40), 35, torch.float32, False),
        ((2, 40), 9, torch.int64, True),
    ],
)
def test_topk_takes_the_earliest_of_equals(shape, k, dtype, largest):
    x = awkward(*shape, dtype=dtype)
    if dtype.is_floating_point:
        x[0, 3:-2] = -torch.inf
    want = [each[:, :k] for each in x.sort(descending=largest, stable=True)]
    assert_same(list(on_device(lambda x: x.topk(k, largest=largest))(x)), want)


def test_topk_of_a_vocabulary_costs_a_fraction_of_a_sort():
    logits = torch.randperm(50_000).float()[None]
    ranked, ordered = check(lambda x: x.topk(50), logits), check(lambda x: x.sort(), logits)
    assert ranked["device_time_s"] < ordered["device_time_s"] / 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_order_statistics(dtype):
    def statistics(x):
        return (
            x.kthvalue(3).values,
            x.median(1),
            x.nanmedian(0, keepdim=True),
            x.median(),
            x.nanmedian(),
            x.nan_to_num().mode().values,
            x.cummax(1),
            x.cummin(0),
        )

    check(statistics, awkward(9, 12, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_searches(dtype):
    def searches(rows, order, values, line):
        return (
            torch.searchsorted(rows, values, sorter=order),
            torch.searchsorted(line, values, side="right", out_int32=True),
            torch.searchsorted(line, 2.5),
            torch.searchsorted(line[:0], values),
            torch.bucketize(values, line[:8]),
        )

    rows, line = awkward(3, 21, dtype=dtype), awkward(33, dtype=dtype).sort().values
    check(searches, rows, rows.argsort(), awkward(3, 50, dtype=dtype), line)


def test_gradients():
    check_gradients(
        lambda x: x.sort(0).values[:, :3] + x.topk(3).values * x.cummax(1).values[:, 2:], torch.randn(4, 5)
    )

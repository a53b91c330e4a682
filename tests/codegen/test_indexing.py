import random

import pytest
import torch
import torch.nn.functional as F

from support import assert_same, check, check_gradients, on_device

aten = torch.ops.aten
DTYPES = [torch.float32, torch.bfloat16, torch.bool, torch.int8, torch.int64]


def data(*shape, dtype=torch.float32):
    """Values whose sums and products are exact, and int64 ones that no float holds."""
    if dtype is torch.int64:
        return torch.randint(-(2**60), 2**60, shape)
    return torch.randint(-1, 3, shape).to(dtype)


def check_with_strides(fn, *args, **options):
    check(fn, *args, **options)
    for got, want in zip(on_device(fn, **options)(*args), fn(*args), strict=True):
        assert got.stride() == want.stride()


@pytest.mark.parametrize("dtype", DTYPES)
def test_gathers(dtype):
    def gathers(x, few, many, rows, columns):
        return (
            x.gather(2, few),
            x.gather(-1, many),
            x.gather(1, few[:, :, :1].expand(-1, -1, 40)),
            x.transpose(0, 2).gather(1, few.transpose(0, 2)),
            x[:, rows[:, None], columns],
            x[rows % 3, :, rows],
            x[..., columns],
            x[0, 0][many],
            x.index_select(1, rows),
            x.flip(0, 2),
            x.transpose(0, 1).flip(1),
            x.roll((1, -7), (0, 2)),
        )

    few, many = torch.randint(40, (2, 45, 2)), torch.randint(40, (3, 50, 70))
    x, rows, columns = data(3, 50, 40, dtype=dtype), torch.randint(40, (9,)), torch.randint(-40, 40, (33,))
    check_with_strides(gathers, x, few, many, rows, columns, target="trn1")


@pytest.mark.parametrize("dtype", DTYPES)
def test_scatters_with_repeated_indices(dtype):
    def scatters(x, index, src, rows):
        return (
            x.scatter(0, index, src),
            x.scatter(1, index[:20] % 3, 1),
            x.scatter_add(0, index, src),
            x.scatter_add(0, index[:, :1].expand(-1, 4), src),
            x.t().scatter_add(1, index.t(), src.t()),
            x.index_put((rows - 20,), src[:, :4], accumulate=True),
            x.index_put((rows, rows % 4), src[:, 0]),
            x.index_add(0, rows, src[:, :4]),
            x.index_copy(0, rows, src[:, :4]),
            x.index_fill(1, rows[:2] % 4 - 4, 1),
        )

    index, rows = torch.randint(20, (150, 3)), torch.randint(20, (150,))
    check_with_strides(scatters, data(20, 4, dtype=dtype), index, data(150, 5, dtype=dtype), rows)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("include_self", [True, False])
def test_reducing_scatters(dtype, include_self):
    def scatters(x, index, src):
        modes = ("prod", "mean", "amax", "amin")
        return (
            *(x.scatter_reduce(0, index, src, mode, include_self=include_self) for mode in ("sum", *modes)),
            *(x.index_reduce(0, index[:, 0], src, mode, include_self=include_self) for mode in modes),
        )

    x, src = data(30, 2, dtype=dtype), data(140, 2, dtype=dtype)
    if dtype.is_floating_point:
        src[3, 0] = torch.nan
    check(scatters, x, torch.randint(25, (140, 2)), src)


def test_a_whole_tile_of_one_index():
    index = torch.zeros(300, dtype=torch.int64)
    check(
        lambda x, i, src: x.index_add(0, i, src, alpha=3), data(2).long(), index, data(300, dtype=torch.int64)
    )


def test_views_written_back():
    def writes(x, row):
        return (
            x.select_scatter(row, 0, -2),
            x.diagonal_scatter(row[:3], 3),
            x.t().diagonal_scatter(row[:4], -2),
            x.as_strided_scatter(row.view(2, 3), (2, 3), (7, 2), 4),
        )

    check_with_strides(writes, torch.randn(5, 6), torch.randn(6))


def test_masks():
    def masked(x, mask, row, values):
        a, b, c = x.clone(), x.clone(), x.clone()
        a[mask] = 2.5
        b[mask[:, 0]] = row
        c[mask] = values
        d = x.index_put((mask,), row[0], accumulate=True)
        return a, b, c, d, x.masked_scatter(mask[0], x.t())

    mask = torch.rand(7, 9) < 0.5
    check(masked, torch.randn(7, 9), mask, torch.randn(9), torch.randn(int(mask.sum())))


def test_empty_and_scalar_tensors():
    def edges(x, scalar, zero, none):
        return (
            scalar.gather(0, zero),
            scalar.scatter_add(0, zero, scalar),
            scalar.index_select(0, zero),
            scalar.index_fill(0, zero, 2),
            scalar.index_copy(0, zero, scalar * 2),
            scalar.flip(0),
            x[none],
            x.index_add(0, none, x[:0]),
            x.scatter(0, none, x),
            x[:, :0].flip(0),
        )

    check(edges, torch.randn(3, 4), torch.tensor(1.5), torch.tensor(0), torch.zeros(0, dtype=torch.int64))


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding(mode):
    check_gradients(lambda x: F.pad(x, (2, 3, 1, 0), mode), torch.randn(2, 3, 5, 6))


def test_gradients():
    def picks(table, x, index, mask):
        rows = F.embedding(index, table, padding_idx=1)
        return rows.masked_scatter(mask, x).gather(1, index[:, None] % 8) + x[index].flip(0)

    check_gradients(
        picks, torch.randn(10, 8), torch.randn(200, 8), torch.randint(10, (200,)), torch.rand(8) < 0.5
    )


def test_one_graph_serves_every_size():
    def both(x, index):
        return x.gather(1, index), x.scatter_add(1, index, x), x[index[:, 0]].flip(1), x.roll(2, 1)

    compiled = on_device(both, dynamic=True)
    for count, (rows, columns) in enumerate([(9, 12), (2100, 5), (7, 700)]):
        x, index = data(rows, columns), torch.randint(5, (rows, columns - 2))
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            assert_same(compiled(x, index), both(x, index))


def _assign(cache, position, new):
    cache[:, :, position] = new


def _assign_slice(cache, position, new):
    cache[:, :, 5:7] = new


def _assign_row(cache, position, new):
    cache[:, :, 5] = new[:, :, 0]


@pytest.mark.parametrize(
    "write",
    [
        _assign,
        _assign_slice,
        _assign_row,
        lambda cache, position, new: cache.index_copy_(2, position, new).sum(),
        lambda cache, position, new: cache.scatter_(2, position[:, None].expand_as(new), new),
    ],
)
def test_a_cache_update_writes_only_its_rows(write):
    cache, new = data(2, 4, 512, 64), data(2, 4, 2, 64)
    summary = check(write, cache, torch.tensor([300, 7]), new)
    assert summary["hbm_write_bytes"] <= 2 * new.nbytes + 64


@pytest.mark.parametrize(
    ("pick", "bad"),
    [
        (lambda x, i: x[i], -7),
        (lambda x, i: x[i, i], 2**32 + 1),
        (lambda x, i: F.embedding(i.int(), x), -1),
        (lambda x, i: x.gather(1, i.expand(6, 2)), -1),
        (lambda x, i: x.index_copy(0, i, x[:2]), -1),
        (lambda x, i: x.scatter_add(1, i[None], x), 6),
    ],
)
def test_an_index_out_of_range_raises_and_the_next_call_works(pick, bad):
    x, compiled = torch.randn(6, 6), on_device(pick)
    with pytest.raises(IndexError, match=rf"index {bad} .*test_indexing.py:{pick.__code__.co_firstlineno}"):
        compiled(x, torch.tensor([0, bad]))
    assert_same(compiled(x, torch.tensor([0, 5])), pick(x, torch.tensor([0, 5])))


def test_an_index_into_an_empty_axis_raises():
    with pytest.raises(IndexError, match="size 0"):
        on_device(lambda x, i: x.index_select(0, i))(torch.zeros(0, 3), torch.tensor([0]))


def test_an_assertion_is_checked_on_the_device():
    def positive(x):
        torch._assert_async((x > 0).all(), "x must be positive")
        return x.log()

    compiled = on_device(positive)
    with pytest.raises(RuntimeError, match=r"x must be positive, at .*test_indexing.py"):
        compiled(torch.tensor([1.0, -1]))
    assert_same(compiled(torch.ones(2)), torch.zeros(2))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("last", [False, True])
def test_embedding_bag(mode, last):
    def bags(table, scales, index, offsets):
        options = {"mode": mode, "include_last_offset": last, "padding_idx": 2 if last else None}
        weights = scales if mode == "sum" else None
        return F.embedding_bag(index, table, offsets, per_sample_weights=weights, **options) + scales[0]

    args = torch.randn(6, 5), torch.randn(20), torch.randint(6, (20,)), torch.tensor([0, 4, 4, 15, 20])
    check(bags, *args)
    check_gradients(bags, *args)


def _llama_cache(cache, start, position, new):
    cache[:2, :, start : start + 2] = new
    return cache[:2, :, : start + 2].sum(2)


def _stacked_cache(cache, start, position, new):
    cache[1][:, position] = new[0]
    between = cache[:, :, :9].sum(2)
    cache[2].index_copy_(1, position, new[1])
    cache[0, 1].scatter_(0, position[:, None].expand(-1, 64), new[0, 0])
    return between + cache[:, :, 7]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("write", [_llama_cache, _stacked_cache])
def test_updates_through_views_write_only_their_rows(write, dynamic):
    cache, new = data(3, 4, 512, 64), data(2, 4, 2, 64)
    summary = check(write, cache, 5, torch.tensor([300, 7]), new, dynamic=dynamic)
    assert summary["hbm_write_bytes"] < cache.nbytes / 100


def test_updates_that_read_what_they_overwrite():
    def shifts(a, b, c):
        a[0, 1:] = a[0, :-1].clone()
        a[1, :3] = a[0, 2:5]
        old = b.clone()
        b[0, :2] = 7
        c[1, :2], b[1, 2:] = b[1, 2:4], c[1, 2:]
        return old + b + a

    check(shifts, torch.randn(2, 6), torch.randn(2, 6), torch.randn(2, 6))


def test_a_gather_within_rows_does_not_pay_for_each_element():
    x, index = torch.randn(128, 1000), torch.randint(1000, (128, 1000))
    few, many = (check(lambda x, i: x.gather(1, i), x, i) for i in (index[:, :1].clone(), index))
    assert few["hbm_read_bytes"] < x.nbytes / 10
    assert many["instructions"] < 20


def _strided(values, rng):
    """The same values, with their axes in any order in memory, and maybe with gaps."""
    order, step = rng.sample(range(values.dim()), values.dim()), rng.choice([1, 1, 2])
    wide = values.permute(order).repeat_interleave(step, -1)
    return wide[..., ::step].permute([order.index(axis) for axis in range(values.dim())])


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.long) for n in range(4, 40))]
)
def test_any_shape_and_strides(seed):
    rng = random.Random(seed)
    shape = [
        rng.choice([1, 2, 5]),
        rng.choice([1, 3, 9, 64]),
        rng.choice([2, 127, 129, 260, 2100 if seed > 3 else 8]),
    ]
    rng.shuffle(shape)
    dim, other = rng.sample(range(3), 2)
    dtype = rng.choice([torch.float32, torch.float16, torch.int16, torch.int64])

    def every(x, index, first, second):
        key = tuple({dim: first, other: second}.get(axis, slice(None)) for axis in range(3))
        picked = x.gather(dim, index)
        return (
            picked,
            x[key],
            x.flip(dim, other),
            x.scatter_reduce(dim, index[:9, :9], picked.flip(other), "amax", include_self=False),
            x.index_add(other, second, x.index_select(other, second)),
            x.topk(min(shape[dim], 11), dim).values,
            *x.sort(dim=dim, stable=True),
        )

    index = torch.randint(shape[dim], [rng.choice([1, size]) for size in shape]).expand(shape)
    first = torch.randint(-shape[dim], shape[dim], (rng.choice([1, 7, 130]), 1))
    second = torch.randint(shape[other], (rng.choice([1, 40]),))
    args = _strided(data(*shape, dtype=dtype), rng), index, first, second
    compiled = on_device(every, target=rng.choice(["trn1", "trn2"]), dynamic=rng.random() < 0.3)
    assert_same(compiled(*args), every(*args), rtol=0, atol=0)


def test_a_mask_whose_sizes_change_apart_from_its_tensor():
    def masked(x, mask):
        y = x * 2
        y[mask] = 1.0
        return y

    compiled = on_device(masked)
    for size in (4, 6, 9):
        x, mask = torch.randn(size, 3, requires_grad=True), torch.rand(size) < 0.5
        got, want = compiled(x, mask), masked(x, mask)
        assert_same((got, torch.autograd.grad(got.sum(), x)), (want, torch.autograd.grad(want.sum(), x)))

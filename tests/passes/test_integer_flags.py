"""Integers are exact unless AWS's flags ask for what its compiler does."""

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed

from support import assert_same, on_device
from torch_neuronsim import tracing
from torch_neuronsim.compiler import collectives
from torch_neuronsim.runtime.ranks import run_ranks

LARGE = torch.tensor([2**31 + 5, -7, 2**30, 2**40 + 1])
ODD = torch.tensor([2**24 + 1, 3])
AT = torch.tensor([1, 0])


def overflowing(x):
    return x * 3 // 2, x[1:] > 0, x.sort().values, x.cumsum(0)


@pytest.mark.parametrize(
    ("flags", "is_exact"),
    [
        ("", True),
        ("--native-int64=enabled", True),
        ("--native-int64=disabled", False),
        ("--native-int64=default", False),
        ("--native-int64=enabled --target=trn1", False),
    ],
)
def test_int64_is_cut_only_when_asked(flags, is_exact):
    cut = [x.int().long() if x.dtype is not torch.bool else x for x in overflowing(LARGE.int())]
    got = on_device(overflowing, compiler_args=flags)(LARGE)
    assert_same(list(got), list(overflowing(LARGE)) if is_exact else cut)


def test_small_int64_work_is_the_same_when_cut():
    def step(table, ids, count):
        count.add_(1)
        rows = torch.nn.functional.embedding(ids.t()[1:], table)
        return rows.topk(2).values.sum() + rows.argmax(), ids.t().expand(2, 3, 2).add(1).flatten()

    def outcome(function):
        table, count = torch.linspace(-1, 1, 20).view(5, 4).requires_grad_(), torch.tensor(3)
        results = function(table, torch.tensor([[0, 4, 2], [1, 4, 3]]), count)
        results[0].backward()
        return results, table.grad, count

    assert_same(outcome(on_device(step, native_int64="disabled")), outcome(step))


# An op's kind, the op, and its result after a downcast.
LOSSY = {
    "mm": ("dot", lambda x: x[:, None] @ torch.ones(1, 1, dtype=x.dtype), [[2**24], [3]]),
    "mv": ("dot", lambda x: torch.eye(2, dtype=x.dtype) @ x, [2**24, 3]),
    "dot": ("dot", lambda x: x @ AT, 2**24),
    "scatter_add": ("scatter", lambda x: torch.zeros_like(x).scatter_add(0, AT, x), [3, 2**24]),
    "index_add": ("scatter", lambda x: torch.zeros_like(x).index_add(0, AT, x), [3, 2**24]),
    "index_put": ("scatter", lambda x: torch.zeros_like(x).index_put((AT,), x, True), [3, 2**24]),
    "pow": ("pow", lambda x: x**2, [2**25 + 1, 9]),
}


@pytest.mark.parametrize("case", LOSSY)
def test_an_op_with_no_integer_datapath_is_downcast_or_refused(case):
    kind, op, lossy = LOSSY[case]
    assert on_device(op, compiler_args=f"--implicit-integer-downcast={kind}")(ODD).tolist() == lossy
    torch.compiler.reset()
    with pytest.raises(BackendCompilerFailed, match=f"OptionError.*Add '{kind}'"):
        on_device(op, compiler_args="--implicit-integer-downcast=all_reduce")(ODD)


def test_a_downcast_sum_over_ranks_goes_through_float32():
    total = on_device(lambda x: collectives.all_reduce(x, "add", [0, 1], 2), implicit_integer_downcast="all")
    assert [x.tolist() for x in run_ranks(lambda _: total(ODD), range(2))] == [[2**25, 6]] * 2


def test_a_saved_model_keeps_the_flags(tmp_path):
    traced = tracing.trace(lambda x: x * 3, LARGE, compiler_args="--native-int64=disabled")
    torch.jit.save(traced, tmp_path / "model.pt")
    assert_same(torch.jit.load(tmp_path / "model.pt")(LARGE), (LARGE.int() * 3).long())

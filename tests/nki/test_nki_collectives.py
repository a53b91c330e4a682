"""`nki.collectives`, against the same exchanges written with lists of tensors."""

import pytest
import torch

import torch_neuronsim
import torch_neuronsim.nki.collectives as ncc
import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from launch import launch
from torch_neuronsim import nki

GROUPS = [[0, 2, 4], [1, 3, 5]]
RING, PAIR = ncc.ReplicaGroup(GROUPS), ncc.ReplicaGroup([[0, 1]])
X = torch.randn(6, 6, 8, generator=torch.Generator().manual_seed(0))


@nki.jit
def exchange(x, call, shape, buffer):
    src, dst = nl.ndarray(x.shape, x.dtype, buffer), nl.ndarray(shape, x.dtype, buffer)
    out = nl.ndarray(shape, x.dtype, nl.shared_hbm)
    nisa.dma_copy(src, x)
    call([src], [dst])
    nisa.dma_copy(out, dst)
    return out


# The call, and the result at a place in the group from the group's tensors.
EXCHANGES = {
    "all_reduce": (lambda s, d: ncc.all_reduce(s, d, RING, nl.add), lambda xs, n: xs.sum(0)),
    "maximum": (lambda s, d: ncc.all_reduce(s, d, RING, nl.maximum), lambda xs, n: xs.amax(0)),
    "all_gather": (lambda s, d: ncc.all_gather(s, d, RING, 0), lambda xs, n: xs.flatten(0, 1)),
    "reduce_scatter": (
        lambda s, d: ncc.reduce_scatter(s, d, RING, 0, nl.add),
        lambda xs, n: xs.sum(0).chunk(3)[n],
    ),
    "ring": (lambda s, d: ncc.collective_permute_implicit([s], [d], RING), lambda xs, n: xs[n - 1]),
    "ring_reduce": (
        lambda s, d: ncc.collective_permute_implicit_reduce([s], [s], [d], RING, nl.add),
        lambda xs, n: 2 * xs[n - 1],
    ),
    "all_to_all": (lambda s, d: ncc.all_to_all(s, d, RING, 0), lambda xs, n: xs.chunk(3, 1)[n].flatten(0, 1)),
    "columns": (lambda s, d: ncc.all_gather(s, d, RING, 1), lambda xs, n: torch.cat(list(xs), 1)),
}
CASES = [(name, memory) for name in EXCHANGES for memory in ("shared_hbm", "sbuf")]


@pytest.mark.parametrize(
    ("name", "memory"),
    [case for case in CASES if case not in (("all_to_all", "sbuf"), ("columns", "shared_hbm"))],
)
def test_each_group_exchanges_its_own_tensors(name, memory):
    call, reference = EXCHANGES[name]
    expected = [reference(X[GROUPS[rank % 2]], rank // 2) for rank in range(6)]
    results = ncc.run_ranks(lambda rank: exchange(X[rank], call, expected[0].shape, getattr(nl, memory)), 6)
    torch.testing.assert_close(results, expected)


def test_a_rank_that_nobody_sends_to_gets_zeros():
    def call(srcs, dsts):
        ncc.collective_permute(srcs, dsts, [(0, 2), (2, 1)])

    results = ncc.run_ranks(lambda rank: exchange(X[rank], call, (6, 8), nl.shared_hbm), 4)
    torch.testing.assert_close(results, [0 * X[0], X[2], X[0], 0 * X[0]])


@nki.jit
def counted(x, out, metadata, call, placed=False):
    call([x], [out], PAIR, metadata, has_rdispls=placed)


@pytest.mark.parametrize(
    ("call", "placed", "expected", "counts"),
    [
        (ncc.all_to_all_v, False, [[1, 0, 0, 11, 12, 0], [4, 5, 6, 0, 0, 0]], [[1, 2], [3, 0]]),
        (ncc.all_to_all_v, True, [[11, 12, 1, 0, 0, 0], [0, 0, 4, 5, 6, 0]], [[1, 2], [3, 0]]),
        (ncc.all_gather_v, False, [[1, 0, 0, 11, 12, 0]] * 2, [[1, 2]] * 2),
    ],
)
def test_counts_are_read_as_the_kernel_runs(call, placed, expected, counts):
    metadata = torch.tensor([[sent, [0, 3], [9, 9], [2, 0]] for sent in ([1, 3], [2, 0])]).to(torch.uint32)
    out = torch.zeros(2, 6)
    ncc.run_ranks(lambda n: counted(torch.arange(1.0, 7) + 10 * n, out[n], metadata[n], call, placed), 2)
    assert (out.tolist(), metadata[:, 2].tolist()) == (expected, counts)


def test_a_count_past_the_end_is_a_fault():
    metadata = torch.tensor([[4, 4], [0, 0], [0, 0]]).to(torch.uint32)
    with pytest.raises(IndexError, match=r"moves 4 elements .* room for 3"):
        ncc.run_ranks(lambda n: counted(torch.ones(6), torch.ones(6), metadata.clone(), ncc.all_to_all_v), 2)


def test_rank_ids_offset_a_dma():
    @nki.jit
    def rows(table):
        out = nl.ndarray((2, 8), table.dtype, nl.shared_hbm)
        for n, rank in enumerate(
            [ncc.rank_id(), ncc.collective_permute_implicit_current_processing_rank_id(1, RING)]
        ):
            nisa.dma_copy(out[n : n + 1], table.ap([[8, 1], [1, 8]], scalar_offset=rank))
        return out

    expected = [X[0, [rank, (rank // 2 - 1) % 3]] for rank in range(6)]
    torch.testing.assert_close(ncc.run_ranks(lambda rank: rows(X[0]), 6), expected)


@nki.jit
def halves(x):
    """Each core sums its half in SBUF and keeps a tile alive; then both sum the whole in HBM, in place."""
    own, out = nl.ds(3 * nl.program_id(), 3), nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    tile, total = nl.load(x[own]), nl.ndarray((3, 8), x.dtype)
    ncc.all_reduce([tile], [total], PAIR, nl.add)
    nl.store(out[own], nl.multiply(total, tile))
    ncc.all_reduce([out], [out], PAIR, nl.add)
    return out


@pytest.mark.filterwarnings("error")
def test_two_cores_run_a_collective_on_shared_hbm_once():
    results = ncc.run_ranks(lambda rank: halves[2](X[rank]), 2)
    torch.testing.assert_close(results, [(X[0] + X[1]) ** 2] * 2)


def on_a_process():
    own = X[torch.distributed.get_rank()]
    ring = exchange(own, lambda s, d: ncc.collective_permute_implicit([s], [d], PAIR), (6, 8), nl.sbuf)
    return halves[2](own), ring


@pytest.mark.long
def test_processes_are_ranks_too():
    torch.testing.assert_close(launch(on_a_process, 2), [((X[0] + X[1]) ** 2, X[1 - n]) for n in range(2)])


def test_a_compiled_model_exchanges_at_each_call_even_if_only_weights_go_in():
    class Model(torch.nn.Module):
        def __init__(self, rank):
            super().__init__()
            self.weight = torch.nn.Parameter(X[rank].clone(), requires_grad=False)

        def forward(self, x):
            return halves[2](self.weight) + x

    models = [torch.compile(Model(rank), backend="neuronsim", fullgraph=True) for rank in range(2)]
    with torch.no_grad():
        for _ in range(2):
            with torch_neuronsim.profile() as profile:
                results = ncc.run_ranks(lambda rank: models[rank](X[2]), 2)
            torch.testing.assert_close(results, [(models[0].weight + models[1].weight) ** 2 + X[2]] * 2)
            assert profile.summary()["collective_time_s"] > 0
            models[1].weight.mul_(2)


def test_shapes_alone_give_a_time_that_grows_with_the_group():
    def seconds(ranks):
        def call(srcs, dsts):
            ncc.all_reduce(srcs, dsts, ncc.ReplicaGroup([range(ranks)]), nl.add)

        with torch_neuronsim.profile() as profile:
            exchange(torch.empty(128, 512, device="meta"), call, (128, 512), nl.shared_hbm)
        return profile.summary()["collective_time_s"]

    assert 0 < seconds(2) < seconds(32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, d: ncc.all_reduce(s, d, PAIR, nl.add), "ran on one rank alone.*run_ranks"),
        (lambda s, d: ncc.all_reduce(s[0], d[0], PAIR, nl.add), "must be lists"),
        (lambda s, d: ncc.all_reduce(s, d, ncc.ReplicaGroup([0, 1]), nl.add), "disjoint lists"),
        (lambda s, d: ncc.all_reduce(s, d, ncc.ReplicaGroup([[0, 1], [1, 2]]), nl.add), "disjoint lists"),
        (lambda s, d: ncc.all_gather(s, d, PAIR, 0), "does not give dst's"),
        (lambda s, d: ncc.all_to_all(s, d, PAIR, 1), "collective_dim is 1"),
        (lambda s, d: ncc.collective_permute(s, d, [(0, 1), (2, 1)]), "receives twice"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(torch_neuronsim.ProgramError, match=message):
        exchange(X[0], call, (6, 8), nl.shared_hbm)

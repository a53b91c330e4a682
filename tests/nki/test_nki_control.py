"""Registers, loops on the core, and two cores side by side."""

import base64
import json
import warnings
import zlib
from pathlib import Path

import pytest
import torch

import torch_neuronsim
import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from support import assert_same, on_device
from torch_neuronsim import ProgramError, nki

X = torch.randn(8, 128, 16)


def count(n):
    return torch.tensor([[n]], dtype=torch.int32)


def loaded(tensor):
    nisa.register_load(register := nisa.register_alloc(), tensor)
    return register


def result(tile):
    nl.store(out := nl.ndarray(tile.shape, tile.dtype, nl.shared_hbm), tile)
    return out


@nki.jit
def sum_of_every_other(x, stop):
    total = nl.zeros(x.shape[1:], x.dtype)
    for index in nl.dynamic_range(1, loaded(stop), 2):
        nisa.tensor_tensor(total, total, nl.load(x.select(0, index)), nl.add)
    return result(total)


@pytest.mark.parametrize("in_a_model", [False, True])
def test_a_loop_takes_its_count_and_its_time_from_a_register(in_a_model):
    run, times = (
        on_device(lambda *given: sum_of_every_other(*given)) if in_a_model else sum_of_every_other,
        [],
    )
    for stop in (0, 4, 7):
        with torch_neuronsim.profile() as profile:
            assert_same(run(X, count(stop)), X[1:stop:2].sum(0))
        times.append(profile.summary()["device_time_s"])
    assert times[0] < times[1] < times[2]


def test_without_values_a_loop_is_assumed_to_run_once():
    with torch_neuronsim.profile() as profile:
        sum_of_every_other(X.to("meta"), count(4).to("meta"))
    (assumption,) = profile.summary()["assumptions"]
    assert __file__ in assumption and "runs once" in assumption


def by_while(left, turn):
    register = loaded(left)
    while register:
        turn()
        nisa.register_load(register, left)


def by_while_loop(left, turn):
    nl.while_loop(loaded(left), lambda _: (turn(), loaded(left))[1])


def by_fori_loop(left, turn):
    nl.fori_loop(0, loaded(left), lambda _: turn())


@pytest.mark.parametrize("repeat", [by_while, by_while_loop, by_fori_loop])
@pytest.mark.parametrize("turns", [0, 3])
def test_loops_nest_and_keep_a_sum_in_psum(repeat, turns):
    @nki.jit
    def kernel(x, n):
        left, tile, total = nl.load(n), nl.load(x), nl.ndarray((16, 16), nl.float32, nl.psum)
        nisa.nc_matmul(total, tile, tile, accumulate=False)

        def turn():
            for _ in nl.dynamic_range(2):
                nisa.nc_matmul(total, nl.multiply(tile, 2.0), tile, accumulate=True)
            nisa.tensor_scalar(left, left, nl.subtract, 1)

        repeat(left, turn)
        return result(nl.copy(total))

    assert_same(kernel(X[0], count(turns)), (1 + 4 * turns) * X[0].T @ X[0], rtol=1e-4, atol=1e-3)


def test_registers_move_and_store():
    @nki.jit
    def kernel(n):
        out, first, second = nl.ndarray((2, 1), nl.int32, nl.shared_hbm), loaded(n), nisa.register_alloc(7)
        nisa.register_store(out[0], second)
        nisa.register_move(second, first)
        nisa.register_store(out[1], second)
        return out

    assert kernel(count(2**30 + 1)).flatten().tolist() == [7, 2**30 + 1]


def test_python_cannot_branch_on_a_register_or_leave_its_loop():
    def leaves(n):
        for _ in nl.dynamic_range(loaded(n)):
            break

    with pytest.raises(TypeError, match="has no value while the kernel is traced"):
        nki.jit(lambda n: 1 if loaded(n) else 0)(count(1))
    with pytest.raises(ProgramError, match="left early"):
        nki.jit(leaves)(count(1))


def swap_and_add(x, n):
    """Each core keeps its tile at the same address, through barriers inside a loop."""
    own, out = nl.program_id(), nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    nisa.dma_copy(kept := nl.ndarray(x.shape[1:], x.dtype, address=(0, 0)), x[own])
    for _ in nl.dynamic_range(loaded(n)):
        nisa.sendrecv(kept, theirs := nl.ndarray(kept.shape, x.dtype), 1 - own, 1 - own, pipe_id=0)
        nisa.tensor_tensor(kept, kept, nl.multiply(theirs, 0.5), nl.add)
    nl.store(out[own], kept)
    return out


def swapped_and_added(x, turns):
    return swapped_and_added(x + x.flip(0) / 2, turns - 1) if turns else x


@pytest.mark.filterwarnings("error::torch_neuronsim.nki.KernelWarning")
@pytest.mark.parametrize("cores", [1, 2])
def test_each_core_keeps_its_own_memory_across_barriers(cores):
    kernel = nki.jit(swap_and_add)
    compiled = on_device(lambda x, n: kernel[2](x * 1.5, n), logical_nc_config=cores)
    assert_same(compiled(X[:2], count(3)), swapped_and_added(X[:2] * 1.5, 3))


def test_the_second_format_of_listings_still_runs():
    text = (Path(__file__).parents[1] / "fixtures" / "kernel_listing_v2.json").read_text()
    assert json.loads(text)["version"] == 2
    listing = base64.b64encode(zlib.compress(text.encode())).decode()
    assert_same(
        torch.ops.neuronsim.kernel([X[:2], count(2)], "swap", listing)[0], swapped_and_added(X[:2], 2)
    )


def test_two_cores_take_the_time_of_one():
    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        tiles = [nl.load(x[n]) for n in range(nl.program_id(), 8, 2)]
        if nl.num_programs() > 1:
            nisa.core_barrier(out, (0, 1))
        for n, tile in zip(range(nl.program_id(), 8, 2), tiles, strict=True):
            nl.store(out[n], nl.exp(tile))
        return out

    summaries = []
    for grid in (1, 2):
        with torch_neuronsim.profile() as profile, warnings.catch_warnings(action="ignore"):
            nki.jit(kernel)[grid](torch.empty(8, 128, 4096, device="meta"))
        summaries.append(profile.summary())
    alone, both = summaries
    assert both["hbm_read_bytes"] == 2 * alone["hbm_read_bytes"]
    assert both["device_time_s"] < 1.3 * alone["device_time_s"]


def test_a_race_is_reported_with_both_lines_and_runs_in_order_of_time():
    @nki.jit
    def kernel(x):
        own, out = nl.program_id(), nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nl.store(out[own], nl.zeros(x.shape[1:], x.dtype))
        nl.store(out[1 - own], nl.exp(nl.load(x[1 - own])))
        return out

    zeroing = kernel.__wrapped__.__code__.co_firstlineno + 3
    with pytest.warns(nki.KernelWarning, match="the cores race") as caught:
        assert_same(kernel[2](X[:2]), X[:2].exp())
    assert all(
        f":{zeroing}" in str(each.message) and f":{zeroing + 1}" in str(each.message) for each in caught
    )

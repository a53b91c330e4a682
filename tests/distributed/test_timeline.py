"""The timeline on which ranks meet."""

import pytest
import torch

import torch_neuronsim
from support import on_device
from torch_neuronsim import ProgramError
from torch_neuronsim.compiler.collectives import all_reduce
from torch_neuronsim.distributed.timeline import Collective, Compute, Receive, Send, simulate
from torch_neuronsim.machine.fabric import abbreviated, groups_of
from torch_neuronsim.runtime.ranks import run_ranks


def test_a_collective_starts_when_the_last_of_its_group_arrives():
    def steps(before, group):
        return [Compute("before", before), Collective(group), Compute("after", 10)]

    schedule = simulate({0: steps(1, (0, 1)), 1: steps(5, (0, 1)), 2: steps(2, (2, 3))})
    assert [rank.work[-1].end_ps for rank in schedule.ranks.values()] == [15, 15, 12]


def test_messages_take_memory_until_they_have_arrived_and_are_taken():
    """The first rank makes one every 2 ps and sends each in 1. The second takes 20 for each."""
    schedule = simulate(
        {0: [Compute("", 2), Send("", 1, 0, 1, nbytes=100)] * 4, 1: [Receive(0, 0), Compute("", 20)] * 4}
    )
    assert [rank.hbm_bytes["activations"] for rank in schedule.ranks.values()] == [100, 300]
    assert schedule.end_ps == 3 + 4 * 20


def test_ranks_that_wait_for_each_other_are_named():
    with pytest.raises(ProgramError, match=r"ranks \[0, 1\] wait for each other"):
        simulate({0: [Receive(1, 0)], 1: [Collective((0, 1))]})


def test_a_profile_waits_for_the_slowest_rank_and_has_the_fullest():
    reduced = on_device(lambda x: all_reduce(x.exp().sum(0), "add", [0, 1], 2), dynamic=False)

    def summary(*rows):
        with torch_neuronsim.profile() as profile:
            run_ranks(lambda rank: reduced(torch.ones(rows[rank], 512)), range(2))
        return profile.summary()

    small, mixed, large = summary(8, 8), summary(8, 2048), summary(2048, 2048)
    assert mixed["device_time_s"] == small["device_time_s"]
    assert mixed["latency_s"] == pytest.approx(large["latency_s"], rel=0.02)
    assert mixed["peak_hbm_bytes"] == large["peak_hbm_bytes"] > small["peak_hbm_bytes"]


@pytest.mark.parametrize(
    "ranks", [[0], [3, 1, 2, 0], [*range(0, 64, 8), *range(1, 64, 8)], list(range(1024))]
)
def test_a_list_of_ranks_is_abbreviated_without_loss(ranks):
    assert len(abbreviated(ranks)) <= 6 and groups_of(abbreviated(ranks), len(ranks)) == (tuple(ranks),)

"""The rules of registers, and the timeline's shortcuts through loops."""

from dataclasses import replace

import pytest
import torch

import torch_neuronsim.nki.language as nl
from bare_core import CHIPS, assemble
from torch_neuronsim.machine.control import Affine, Assumption, Fork, If, Loop, Read, verify_control
from torch_neuronsim.machine.errors import ProgramError
from torch_neuronsim.machine.program import Body, Program
from torch_neuronsim.simulator.execute.core import Core
from torch_neuronsim.simulator.timing.timeline import block_timings, simulate

ROW = 128 * 64
R0, R1 = Affine.of(0), Affine.of(1)


def program_of(steps, rows, target):
    """`steps(add_one)` is a kernel on a tensor of `rows` and a count. `add_one(n)` adds 1 to row n in place."""
    hbm = {0: torch.zeros(rows * ROW), 1: torch.tensor([3], dtype=torch.int32)}
    kernel = lambda x, count: nl.store(x[:128], nl.add(nl.load(x[:128]), 1))  # noqa: E731
    plain = assemble(kernel, hbm[0].view(-1, 64), hbm[1], target=target.name)
    (launch,) = plain.launches
    body = Body(tuple(steps(lambda row: launch.body.steps[0]._replace(shifts={0: row * ROW}))))
    return Program(plain.buffers, [launch._replace(body=body)], plain.inputs, plain.outputs), hbm


@pytest.mark.parametrize(
    ("steps", "added"),
    [
        (lambda add: [Loop(0, 40, (add(R0),))], [1] * 40),
        (lambda add: [Loop(0, 20, (Loop(1, R0, (add(R1),)),))], [*range(19, -1, -1)]),
        (lambda add: [Loop(0, 9, (If(R0 - 5, (add(R0),), (add(0),)),))], [6, 0, 0, 0, 0, 0, 1, 1, 1]),
        (lambda add: [Read(0, 1), Loop(1, R0, (add(R1),), Assumption((1,), "one turn"))], [1, 1, 1, 0]),
    ],
)
def test_loops_give_the_values_and_the_time_of_each_call_in_turn(steps, added):
    target = CHIPS["trn1"]
    program, hbm = program_of(steps, len(added), target)
    decisions = Core(target).run(program, hbm)
    assert hbm[0][::ROW].tolist() == added
    calls = list(block_timings(program, target, decisions))
    unrolled, _ = program_of(lambda add: [add(0)] * sum(added), len(added), target)
    assert len(calls) == sum(added)
    assert simulate(program, target, decisions).device_ps == simulate(unrolled, target).device_ps


def test_two_cores_that_work_in_place_do_not_wait_for_each_other():
    target = CHIPS["trn2"]
    alone, _ = program_of(lambda add: [Loop(0, 30, (add(R0),))], 60, target)
    both, _ = program_of(
        lambda add: [Fork(tuple((Loop(0, 30, (add(R0 + n),)),) for n in (0, 30)))], 60, target
    )
    two_cores = replace(target, cores=2)
    assert simulate(both, two_cores).device_ps == simulate(alone, two_cores).device_ps


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([Loop(0, R1, ())], "r1 before anything sets it"),
        ([If(1, (Read(0, 0),)), If(R0, ())], "r0 before anything sets it"),
        ([Read(0, 0), If(R0, ())], "no assumption"),
    ],
)
def test_the_verifier_follows_registers(steps, message):
    with pytest.raises(ProgramError, match=message):
        verify_control(steps, lambda _: [], "a kernel")

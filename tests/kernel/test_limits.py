"""Past a limit of size, work is refused before it takes the memory."""

import itertools
import os

import numpy as np
import psutil
import pytest
import torch

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim import Profile, ProfileError, ProgramError, estimate, load_target, nki
from torch_neuronsim.aot import container
from torch_neuronsim.kernel import limits
from torch_neuronsim.parallel import checkpoint_files


def test_a_tensor_past_the_limit():
    with pytest.raises(ProgramError, match="more than 2,199,023,255,552 elements"):
        estimate(lambda x: x @ x.T, (torch.empty(10**7, 8, device="meta"),))


@pytest.mark.parametrize(
    "limit, unit", [("MAX_INSTRUCTIONS", "instructions as written"), ("MAX_CALLS", "calls of blocks")]
)
def test_a_program_past_a_limit_names_the_line(monkeypatch, limit, unit):
    monkeypatch.setattr(limits, limit, 3)
    with pytest.raises(ProgramError, match=rf"(?=.*test_limits.py:\d+).* has more than 3 {unit}"):
        estimate(lambda x: x.exp() * 3, (torch.empty(8192, 4099 + len(unit), device="meta"),))


@nki.jit
def looped(x, iterations, body):
    for n in iterations:
        body(x, n)


def add_one(x, n):
    nl.store(x[n : n + 1], nl.add(nl.load(x[n : n + 1]), 1))


def test_a_size_that_is_known_ahead_is_refused_before_any_work():
    with pytest.raises(
        ProgramError, match=r"test_limits.py:\d+: this loop has more than 2,000,000 iterations"
    ):
        nki.jit(lambda: nl.affine_range(10**12))()
    with pytest.raises(ProgramError, match="more than 2,000,000 programs"):
        nki.jit(lambda: None)[10**5, 10**5]()
    with pytest.raises(ProgramError, match=r"test_limits.py:\d+: a tensor .* elements"):
        nki.jit(lambda: nl.zeros((10**7, 10**7), nl.float32, nl.shared_hbm))()


@pytest.mark.parametrize(
    "body",
    [
        add_one,
        lambda x, n: add_one(x, n % 4),
        lambda x, n: nisa.memset(nl.ndarray((1, 1), nl.float32), n),
        lambda x, n: nl.zeros((4, 4), nl.float32, nl.hbm),
        lambda x, n: nl.ndarray((4, 4), nl.float32, nl.hbm),
        lambda x, n: nl.shared_constant(np.eye(128, dtype=np.float32)),
        lambda x, n: nisa.core_barrier(x, (0, 1)),
    ],
)
def test_a_kernel_that_would_never_end_is_stopped_at_its_allowance(monkeypatch, body):
    monkeypatch.setattr(limits, "INSTRUCTION_BUDGET", 300)
    with pytest.raises(ProgramError, match=r"test_limits.py:\d+: looped has written more than 300 "):
        looped[2](torch.empty(10**9, 8, device="meta"), iterations := itertools.count(), body)
    assert next(iterations) < 310


def test_a_kernel_that_makes_progress_may_pass_its_budget(monkeypatch):
    monkeypatch.setattr(limits, "INSTRUCTION_BUDGET", 30)
    monkeypatch.setattr(limits, "MAX_INSTRUCTIONS", 301)
    looped(x := torch.zeros(100, 8), range(100), add_one)
    assert x.eq(1).all()


def test_a_long_kernel_can_be_allowed_up_to_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "INSTRUCTION_BUDGET", 30)
    monkeypatch.setattr(limits, "MAX_INSTRUCTIONS", 100)
    monkeypatch.setenv("NEURONSIM_LONG_KERNELS", "1")
    looped(x := torch.zeros(1, 8), [0] * 20, add_one)
    assert x.eq(20).all()
    with pytest.raises(ProgramError, match=r"test_limits.py:\d+: looped has more than 100 instructions"):
        looped(x, itertools.repeat(0), add_one)


@pytest.mark.parametrize(
    "load",
    [container.read_payload, lambda path: checkpoint_files.read(path, False), Profile.load, load_target],
)
def test_a_file_larger_than_memory(tmp_path, load):
    (path := tmp_path / "sparse.toml").touch()
    os.truncate(path, psutil.virtual_memory().total + 1)
    with pytest.raises((ValueError, ProfileError), match=r"sparse.toml.*(bytes|MiB)"):
        load(path)

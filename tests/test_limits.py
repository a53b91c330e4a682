"""Past a limit of size, work is refused before it takes the memory."""

import os

import psutil
import pytest
import torch

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim import Profile, ProfileError, ProgramError, estimate, load_target, nki
from torch_neuronsim.aot import container
from torch_neuronsim.machine import limits
from torch_neuronsim.parallel import checkpoint_files


def test_a_tensor_past_the_limit():
    with pytest.raises(ProgramError, match="more than 2,199,023,255,552 elements"):
        estimate(lambda x: x @ x.T, (torch.empty(10**7, 8, device="meta"),))


@pytest.mark.parametrize(
    "limit, unit", [("MOST_INSTRUCTIONS", "instructions as written"), ("MOST_CALLS", "calls of blocks")]
)
def test_a_program_past_a_limit_names_the_line(monkeypatch, limit, unit):
    monkeypatch.setattr(limits, limit, 3)
    with pytest.raises(ProgramError, match=rf"(?=.*test_limits.py:\d+).* has more than 3 {unit}"):
        estimate(lambda x: x.exp() * 3, (torch.empty(8192, 4099 + len(unit), device="meta"),))


@pytest.mark.parametrize("loop, most", [(nl.affine_range, limits.MOST_INSTRUCTIONS), (range, 100)])
def test_a_kernel_that_would_never_end(monkeypatch, loop, most):
    @nki.jit
    def kernel(x):
        tile = nl.ndarray((1, 1), nl.float32, nl.sbuf)
        for _ in loop(10**12):
            nisa.memset(tile, 0)

    monkeypatch.setattr(limits, "MOST_INSTRUCTIONS", most)
    with pytest.raises(ProgramError, match=rf"(?s)(?=.*test_limits.py:\d+).*more than {most:,}"):
        kernel(torch.ones(1))


@pytest.mark.parametrize(
    "load",
    [container.read_payload, lambda path: checkpoint_files.read(path, False), Profile.load, load_target],
)
def test_a_file_larger_than_memory(tmp_path, load):
    (path := tmp_path / "sparse.toml").touch()
    os.truncate(path, psutil.virtual_memory().total + 1)
    with pytest.raises((ValueError, ProfileError), match=r"sparse.toml.*(bytes|MiB)"):
        load(path)

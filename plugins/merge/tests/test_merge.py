import pytest
import torch
from torch import nn


class Projections(nn.Module):
    def __init__(self, *biases):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(48, 16 * (n + 1), bias=bias) for n, bias in enumerate(biases))

    def forward(self, x):
        return torch.cat([part(x).sin() for part in self.parts], -1)


def matmuls(folder):
    (graph,) = folder.glob("*/*_simplify.txt")
    return graph.read_text().count("mm.default(")


@pytest.mark.parametrize("biases", [(True, True, True), (False, False), (True, False, True)])
@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_projections_of_one_input_become_one_matmul(neuronsim, tmp_path, biases, dynamic):
    model = neuronsim.compile(Projections(*biases), dynamic=dynamic, dump_dir=tmp_path)
    model.assert_equals_eager(torch.randn(2, 7, 48))
    model.assert_no_host_ops()
    assert matmuls(tmp_path) == 1
    assert model.profiles[0].summary()["load_time_s"] > 0


@torch.no_grad()
def test_it_can_be_switched_off(neuronsim, tmp_path):
    neuronsim.compile(Projections(True, True), disable=["merge"], dump_dir=tmp_path)(torch.randn(7, 48))
    assert matmuls(tmp_path) == 2


def test_training_is_left_alone(neuronsim, tmp_path):
    neuronsim.compile(Projections(True, True), dump_dir=tmp_path).assert_equals_eager(torch.randn(7, 48))
    assert matmuls(tmp_path) == 2


@torch.no_grad()
def test_returned_projections_are_contiguous_and_apart(neuronsim):
    q, k = nn.Linear(8, 8), nn.Linear(8, 8)
    results = neuronsim.compile(lambda x: (q(x), k(x))).assert_equals_eager(torch.randn(2, 3, 8))
    assert all(result.is_contiguous() for result in results)


def test_conformance(neuronsim):
    neuronsim.check_pass("merge")

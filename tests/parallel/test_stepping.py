"""An optimizer's step is compiled once for each shape, and runs as one program."""

import copy
import functools

import pytest
import torch
from torch import optim

import torch_neuronsim
from torch_neuronsim.parallel.stepping import step_on_core
from torch_neuronsim.runtime import events

pytestmark = pytest.mark.filterwarnings("error::torch_neuronsim.FallbackWarning")
OTHERS = "Adam Adadelta Adagrad Adamax ASGD NAdam RAdam RMSprop Rprop"


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(functools.partial(optim.AdamW, betas=[0.8, 0.9]), id="AdamW"),
        pytest.param(functools.partial(optim.SGD, momentum=0.9), id="SGD"),
        *(pytest.param(getattr(optim, name), marks=pytest.mark.long) for name in OTHERS.split()),
    ],
)
def test_a_step_compiles_once_for_each_shape(make):
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in [(3, 7), (7,)] * 6]
    theirs = copy.deepcopy(ours)
    stepped, plain = make(ours, lr=0.1), make(theirs, lr=0.1)
    step_on_core(stepped)
    before = torch_neuronsim.stats()["graphs_compiled"]
    for rate in (0.1, 0.2, 0.05):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        stepped.param_groups[0]["lr"] = plain.param_groups[0]["lr"] = rate
        with events.recording() as log:
            stepped.step()
        plain.step()
    torch.testing.assert_close(ours, theirs)
    # SGD's first step makes its momentum, and so is another graph.
    graphs = 4 if isinstance(plain, optim.SGD) else 2
    assert torch_neuronsim.stats()["graphs_compiled"] - before == graphs
    assert sum(isinstance(event, events.ProgramRun) for event in log) == 1

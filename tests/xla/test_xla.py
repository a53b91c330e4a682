"""Scripts that train through torch_xla's names."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_neuronsim
from launch import launch


def imports():
    torch_neuronsim.compat.install()
    import torch_xla.core.xla_model as xm
    import torch_xla.distributed.parallel_loader as pl
    import torch_xla.distributed.xla_backend  # noqa: F401

    return xm, pl


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


def batches(rows=slice(None)):
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(4, 8, generator=generator)[rows], torch.arange(4)[rows]) for _ in range(10)]


def train(model, loader, step, device="cpu"):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for x, labels in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x.to(device)), labels.to(device=device)).backward()
        step(optimizer)
        schedule.step()
    return optimizer


def runs_on_core(function):
    with torch_neuronsim.profile() as profile:
        function()
    return profile.summary()["instructions"] > 0 and not profile.summary()["host_ops"]


def data_parallel_script(xm, pl):
    rank, device, want = xm.get_ordinal(), xm.xla_device(), mlp()
    assert xm.xrt_world_size() == 2 and xm.is_master_ordinal() == (rank == 0)
    train(want, batches(), lambda optimizer: optimizer.step())
    model, ended = mlp().to(device), []

    def step(optimizer):
        xm.optimizer_step(optimizer)
        xm.add_step_closure(ended.append, (len(ended),))

    before = torch_neuronsim.stats()["graphs_compiled"]
    optimizer = train(model, pl.MpDeviceLoader(batches(slice(rank, None, 2)), device), step, "xla")
    assert_close(model.state_dict(), want.state_dict())
    assert ended == list(range(10))
    # Forward and backward; then for each shape the mean, and the update with and without momentum, whatever the rate.
    assert torch_neuronsim.stats()["graphs_compiled"] - before == 2 + 4 * 3
    assert runs_on_core(optimizer.step) and runs_on_core(lambda: model[0](torch.ones(8)))
    assert not runs_on_core(lambda: model.cpu()(torch.ones(8)))


def zero_in_a_compiled_step(xm):
    import torch_xla
    from neuronx_distributed.optimizer import NeuronZero1Optimizer
    from neuronx_distributed.parallel_layers import parallel_state

    parallel_state.initialize_model_parallel()
    torch.manual_seed(0)
    want = nn.Linear(8, 5)
    model = copy.deepcopy(want).to(torch_xla.device())
    ours = NeuronZero1Optimizer(model.parameters(), torch.optim.SGD, lr=0.1)

    def step(model, optimizer, x, labels, clip=False):
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0) if clip else None
        optimizer.step()
        return norm

    norm = step(want, torch.optim.SGD(want.parameters(), lr=0.1), *batches()[0], clip=True)
    torch_xla.compile(step)(model, ours, *batches(slice(xm.get_ordinal(), None, 2))[0])
    assert norm > 1
    assert_close((model.state_dict(), ours.grad_norm), (want.state_dict(), norm))


def collectives(xm):
    rank = xm.get_ordinal()
    x = torch.arange(4.0, device="xla").view(2, 2) + rank
    both = torch.stack([x - rank, x - rank + 1])
    assert_close(xm.all_reduce(xm.REDUCE_SUM, x, scale=0.5), both.mean(0))
    assert_close(xm.all_reduce(xm.REDUCE_SUM, x, groups=[[0], [1]]), x)
    assert_close(xm.all_gather(x, dim=1), torch.cat(list(both), 1))
    assert_close(xm.reduce_scatter(xm.REDUCE_SUM, x, 1.0, 1, 2), both.sum(0)[:, [rank]])
    with pytest.raises(ValueError, match="each of the 2 ranks"):
        xm.all_reduce(xm.REDUCE_SUM, x, groups=[[0, 5]])
    xm.all_reduce(xm.REDUCE_MAX, [x])
    assert_close(x, both[1])
    dist.all_reduce(x)
    assert_close(x, both[1] * 2)
    assert xm.mesh_reduce("count", rank + 1, sum) == 3
    assert xm.rendezvous("end", bytes([rank])) == [b"\0", b"\1"]
    with pytest.raises(torch_neuronsim.ProgramError, match="rendezvous 'tag 1'"):
        xm.rendezvous(f"tag {rank}")


def autocast_and_odd_optimizers():
    model, x = mlp().to("xla"), torch.ones(2, 8)
    for device in ("cuda", "xla"):
        with torch.autocast(device, torch.bfloat16):
            assert model(x).dtype is torch.bfloat16
    assert_close(torch.jit._trace.trace(model, x)(x), model(x))
    unbound = torch.compile(lambda x: torch.Tensor.to(x, torch.int32), backend="eager", fullgraph=True)
    with torch.device("cpu"):
        assert_close(unbound(x), x.int())
    model(x).sum().backward()

    class Prudent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for each in self.param_groups[0]["params"]:
                if each.grad.isfinite().all():
                    each -= each.grad

    want = [p - p.grad for p in model.parameters()]
    with pytest.warns(torch_neuronsim.FallbackWarning, match="Prudent.step runs on the host"):
        Prudent(model.parameters(), {}).step()
    assert_close(list(copy.deepcopy(model).parameters()), want)


def script():
    xm, pl = imports()
    dist.init_process_group("xla", init_method="xla://")
    data_parallel_script(xm, pl)
    zero_in_a_compiled_step(xm)
    collectives(xm)
    if xm.is_master_ordinal():
        autocast_and_odd_optimizers()


def test_an_unchanged_script_trains_on_the_cores_of_two_processes():
    launch(script, 2, backend=None)


def test_the_children_of_a_hooked_module_keep_their_names():
    class Picker(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(8, 8)

        def forward(self, x):
            return self.linear(x)

    xm, _ = imports()
    model = nn.Sequential(Picker())
    model[0].register_forward_pre_hook(lambda *_: None)
    model.to(xm.xla_device())
    with torch.no_grad(), torch_neuronsim.profile() as profile:
        model(torch.randn(2, 8))
    assert [row["name"] for row in profile.by("module") if row["kernels"]] == ["0.linear"]


@pytest.mark.parametrize("variable", ["XLA_USE_BF16", "XLA_DOWNCAST_BF16"])
def test_the_bf16_variables_give_the_values_time_and_memory_of_bf16(monkeypatch, variable):
    def outcome(model, x):
        with torch_neuronsim.profile() as profile:
            (out := model.to(xm.xla_device())(x).float()).backward(torch.ones_like(out))
        figures = [profile.summary()[name] for name in ("latency_s", "peak_hbm_bytes", "host_ops")]
        return out, model[0].weight.grad, figures

    xm, _ = imports()
    x = batches()[0][0]
    out, grad, figures = outcome(mlp().bfloat16(), x.bfloat16())
    monkeypatch.setenv(variable, "1")
    monkeypatch.setenv("NEURON_RT_STOCHASTIC_ROUNDING_EN", "0")
    *got, got_figures = outcome(model := mlp(), x)
    assert_close(got, [out.float(), grad], rtol=0, atol=0)
    assert got_figures == figures
    assert_close(model.cpu().state_dict(), mlp().bfloat16().float().state_dict(), rtol=0, atol=0)


def test_bf16_training_rounds_stochastically_and_takes_float32_code(monkeypatch):
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x.add_(1).float() + torch.zeros(64))

    xm, _ = imports()
    monkeypatch.setenv("XLA_USE_BF16", "1")
    model, x = Shifted(64, 64), torch.zeros(64)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.to(xm.xla_device()).parameters(), lr=2**-10)
    model(x).sum().backward()
    optimizer.step()
    assert x.tolist() == [1] * 64
    # The step is a quarter of the way to the next bf16.
    assert 0.2 < (model.weight < 1).float().mean() < 0.3

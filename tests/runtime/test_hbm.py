"""What HBM holds, and what crosses PCIe, across graphs, host ops and calls."""

import pytest
import torch
import transformers
from torch import nn

import torch_neuronsim
from support import on_device
from torch_neuronsim import estimate
from torch_neuronsim.machine.targets import TRN2

MIB = 1 << 20


def transferred(profile):
    """The bytes uploaded and downloaded."""
    runs = profile._whole().ledger.runs
    times_ps = sum(run.send_ps for run in runs), sum(run.fetch_ps for run in runs)
    return [pytest.approx(time_ps * TRN2.host_bytes_per_ns / 1000, abs=1) for time_ps in times_ps]


def profiled(function, *args, **kwargs):
    with torch_neuronsim.profile() as profile:
        function(*args, **kwargs)
    return profile


@torch.compiler.disable
def graph_break():
    pass


class Choice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(512, 512, bias=False) for _ in range(4))
        self.table = nn.Parameter(torch.ones(512, 512))

    def forward(self, x):
        return self.layers[0](x) + self.layers[1].weight.double().sum().float() + self.table[0].exp()


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)])
def test_every_weight_counts_once_whether_it_is_packed_sliced_read_by_the_host_or_unread(wrap):
    profile = estimate(wrap(Choice()), torch.ones(1, 512), options={"fallback": "allow"})
    assert profile.summary()["hbm_bytes"]["weights"] == pytest.approx(5 * MIB, abs=4096)
    rows = {row["name"]: row["peak_hbm_bytes"] for row in profile.by("module")}
    assert rows["layers.3"] == MIB and sum(rows.values()) == profile.summary()["peak_hbm_bytes"]


def test_nothing_is_said_to_fit_when_all_of_it_ran_on_the_host():
    assert not estimate(torch.exp, torch.ones(2).double(), options={"fallback": "allow"}).summary()["fits"]


class Layer(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.linear, self.breaks = nn.Linear(64, 64), breaks

    def forward(self, x):
        y = self.linear(x).tanh()
        if self.breaks:
            graph_break()
        return y


def test_graph_breaks_change_neither_the_saved_activations_nor_the_transfers():
    x = torch.ones(4096, 64)
    whole, broken = (
        estimate(nn.Sequential(*(Layer(breaks) for _ in range(8))), x, train=True) for breaks in (False, True)
    )
    assert broken.summary()["peak_hbm_bytes"] == pytest.approx(
        whole.summary()["peak_hbm_bytes"], abs=1.1 * MIB
    )
    assert broken.summary()["peak_hbm_bytes"] > 9 * MIB
    # The input and the loss's gradient go in, and the output comes back.
    assert [2 * MIB, MIB] == transferred(whole) == transferred(broken)


def test_an_input_is_uploaded_once_in_each_call():
    def twice(x):
        y = x.exp()
        graph_break()
        return y + x

    compiled, x = on_device(twice, fullgraph=False), torch.ones(1024)
    assert transferred(profiled(lambda: [compiled(x), compiled(x)])) == [2 * x.nbytes, 2 * x.nbytes]


@pytest.mark.parametrize(
    "on_host", [lambda x: x.double().float(), torch.compiler.disable(lambda x: x.mul_(2))]
)
def test_a_host_op_moves_its_tensors_both_ways(on_host):
    x = torch.ones(1024)
    compiled = on_device(lambda x: on_host(x.exp()).sum(), fullgraph=False, fallback="allow")
    assert transferred(profiled(compiled, x)) == [2 * x.nbytes, x.nbytes + 4]


def test_a_result_that_is_only_passed_on_stays_on_the_core():
    first, second, x = on_device(lambda x: x.exp()), on_device(lambda x: x.sum()), torch.ones(1024)
    assert transferred(profiled(lambda: second(first(x)))) == [x.nbytes, 4]


def test_a_cache_that_is_handed_back_stays_on_the_core():
    step = on_device(lambda x, cache: (x @ cache.T, torch.cat([cache, x])), dynamic=True)
    x = torch.ones(2, 64)
    _, cache = step(x, torch.ones(100, 64))
    profile = profiled(step, x, cache)
    assert transferred(profile) == [x.nbytes, 2 * 102 * 4]
    assert profile.summary()["peak_hbm_bytes"] >= 2 * cache.nbytes


@torch.no_grad()
def test_a_decode_step_moves_only_its_token_and_its_logits():
    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.ones(1, 40, dtype=torch.long)
    cache, compiled = model(ids).past_key_values, on_device(model)
    assert transferred(estimate(model, ids[:, :1], {"past_key_values": cache})) == [8, 16 * 4]
    compiled(ids[:, :1], past_key_values=cache)
    assert transferred(profiled(compiled, ids[:, :1], past_key_values=cache)) == [8, 16 * 4]


def test_gradients_and_an_optimizers_state_stay_on_the_core():
    model, x = nn.Linear(512, 512, bias=False), torch.ones(1, 512)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    compiled, update = on_device(model), on_device(optimizer.step, fullgraph=False)
    for _ in range(2):
        compiled(x).sum().backward()
        profile = profiled(update)
    assert transferred(profile) == [0, 0]
    for held in (profile, profiled(compiled, x)):
        assert (held.summary()["hbm_bytes"]["weights"], held.summary()["hbm_bytes"]["state"]) == (
            MIB,
            2 * MIB,
        )


def test_results_count_until_they_die():
    compiled, x = on_device(lambda x: x.expand(256, -1).exp()), torch.ones(1024)
    kept = profiled(lambda: [compiled(x) for _ in range(3)])
    dropped = profiled(lambda: [compiled(x).shape for _ in range(3)])
    assert [each.summary()["peak_hbm_bytes"] - x.nbytes for each in (kept, dropped)] == [3 * MIB, MIB]

"""NxDPPModel in one process, which poses as a rank or holds every stage itself."""

import copy

import pytest
import torch
import transformers
from torch import nn

import torch_neuronsim
from pipeline_models import Block, LlamaLayer, Tied, in_one_process, llama, tied, tokens
from torch_neuronsim.parallel import as_rank, load, save
from torch_neuronsim.pipeline import NxDPPModel, estimate_step

NAMES = ["input_ids", "labels"]
AUTO = {"transformer_layer_cls": Block, "input_names": NAMES, "auto_partition": True}
CUT = AUTO | {"auto_partition": False}


@pytest.fixture
def alone():
    with as_rank(1, 0):
        yield


def local_names(rank, ranks, model, **config):
    with as_rank(ranks, rank, 1, ranks):
        return {name for name, _ in NxDPPModel(model, **config).local_named_parameters()}


def layers_in(names):
    return sorted({int(name.split(".")[1]) for name in names if name.startswith("layers.")})


def test_the_last_stages_take_the_remainder():
    held = [layers_in(local_names(rank, 4, Tied(10), **AUTO)) for rank in range(4)]
    assert held == [[0, 1], [2, 3], [4, 5, 6], [7, 8, 9]]


def test_a_weight_belongs_where_it_is_used():
    config = CUT | {"pipeline_cuts": ["embed", "layers.0", "layers.2"], "virtual_pipeline_size": 2}
    first, last = (local_names(rank, 2, Tied(), num_microbatches=2, **config) for rank in range(2))
    assert (layers_in(first), layers_in(last)) == ([1, 2], [0, 3])
    assert "embed.weight" in first
    assert {"head.weight", "scale"} <= last - first


@pytest.mark.parametrize(
    ("config", "error"),
    [
        (AUTO | {"pipeline_cuts": ["layers.0"]}, RuntimeError),
        (CUT | {"pipeline_cuts": ["layers.9"]}, RuntimeError),
        (CUT | {"pipeline_cuts": ["layers.0.linear"]}, RuntimeError),
        (AUTO | {"transformer_layer_cls": None}, ValueError),
        (AUTO | {"transformer_layer_cls": nn.GRU}, ValueError),
        (CUT | {"pipeline_cuts": ["layers.0"], "input_names": None}, ValueError),
        (AUTO | {"input_names": ["ids"]}, ValueError),
        (CUT | {"pipeline_cuts": ["layers.0", "layers.1"]}, ValueError),
        (AUTO | {"tracer_cls": "jax"}, ValueError),
        (AUTO | {"virtual_pipeline_size": 2, "num_microbatches": 3}, ValueError),
        (CUT | {"pipeline_cuts": ["layers.0", "layers.0"]}, AssertionError),
        (AUTO | {"virtual_pipeline_size": 3, "num_microbatches": 2}, AssertionError),
        (AUTO | {"return_mb_loss": True, "broadcast_and_average_loss": True}, AssertionError),
    ],
)
def test_misuse_when_wrapping(config, error):
    with pytest.raises(error) as raised:
        local_names(0, 2, Tied(), **config)
    assert raised.type is error


@pytest.mark.parametrize(
    ("config", "batch", "error", "words"),
    [
        ({}, {"input_ids": tokens()["labels"]}, RuntimeError, "traced for"),
        ({}, tokens() | {"labels": tokens(2)["labels"]}, AssertionError, "one batch size"),
        ({}, tokens(3), RuntimeError, "multiple"),
        ({}, tokens() | {"labels": [1]}, ValueError, "must be a tensor"),
        ({}, tokens() | {"labels": torch.empty(4, device="meta")}, ValueError, "on the CPU"),
        ({"output_loss_value_spec": (True, False)}, tokens(), RuntimeError, "Mirror"),
        ({"output_loss_value_spec": {"loss": False, "logits": False}}, tokens(), RuntimeError, "one True"),
        ({}, tokens(), RuntimeError, "torchrun"),
    ],
)
def test_misuse_when_running_is_refused_on_the_first_rank_too(config, batch, error, words):
    with as_rank(2, 0, 1, 2):
        model = NxDPPModel(Tied(), num_microbatches=2, **AUTO, **config)
        with pytest.raises(error, match=words):
            model.run_train(**batch)


def test_step_by_step():
    with pytest.raises(RuntimeError, match="not initialized"):
        NxDPPModel(Tied(), Block)
    with as_rank(2, 1, 1, 2):
        model = NxDPPModel(Tied(), Block)
        for call in (model, model.train, model.eval, model.state_dict, model.local_parameters):
            with pytest.raises(RuntimeError):
                call()
        with pytest.raises(AssertionError):
            model.cut_pipeline_stage("layers.2")
        model.trace(input_names=NAMES)
        model.cut_pipeline_stage("layers.2")
        model.partition()
        with pytest.raises(AssertionError):
            model.cut_pipeline_stage("layers.0")
    assert layers_in(model.local_state_dict()) == [3]
    assert len(list(model.parameters())) == len(list(Tied().parameters()))


def test_state_keeps_the_original_names():
    whole, states = llama().state_dict(), {}
    for rank in range(2):
        with as_rank(2, rank, 1, 2):
            model = NxDPPModel(
                llama().apply(lambda m: [x.data.zero_() for x in m.parameters()]),
                **AUTO | {"transformer_layer_cls": LlamaLayer},
            )
        model.checkpoint_layers()
        model.load_state_dict(whole)
        assert dict(model.local_named_parameters()).keys() == model.local_state_dict().keys()
        states |= model.local_state_dict()
    torch.testing.assert_close(states, dict(whole), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="Missing"):
        model.load_state_dict({})


@pytest.mark.parametrize("sharded", [True, False])
def test_a_stage_loads_its_own_checkpoint_or_the_whole_models(sharded, tmp_path):
    with as_rank(2, 1, pipeline_parallel_size=2):
        saved, model = NxDPPModel(tied(), **AUTO).local_state_dict(), NxDPPModel(Tied(), **AUTO)
        save({"model": saved}, tmp_path)
        torch.save({"model": tied().state_dict()}, tmp_path / "whole.pt")
        load(tmp_path if sharded else tmp_path / "whole.pt", model, sharded=sharded)
    torch.testing.assert_close(model.local_state_dict(), saved)


def test_swapping_a_child_takes_effect(alone):
    model = NxDPPModel(tied(1), **AUTO)
    expected = copy.deepcopy(model.original_torch_module).eval()
    expected.layers[0] = nn.Identity()
    for name, child in model.local_module.named_children():
        if isinstance(child, model.transformer_layer_cls):
            model.local_module.add_module(name, nn.Identity())
    model.num_microbatches = 2
    torch.testing.assert_close(model.run_eval(**tokens()), expected(**tokens()))


def test_a_profile_names_the_modules_inside_a_layer(alone):
    with torch_neuronsim.profile() as profile:
        NxDPPModel(tied(1), **AUTO).run_eval(**tokens())
    assert "linear" in str(profile).split()


def test_autocast_for_cuda_takes_effect(alone):
    model = NxDPPModel(tied(1), **AUTO)
    with torch.autocast("cuda", torch.bfloat16):
        assert model.run_eval(**tokens())["logits"].dtype is torch.bfloat16


def test_a_list_of_layers(alone):
    layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
    expected, x, y = copy.deepcopy(layers), torch.randn(4, 4), torch.randn(4, 4)
    config = {"manual_pp_partition": True, "manual_pp_loss_fn": nn.MSELoss(), "return_mb_loss": True}
    model = NxDPPModel(list(layers), num_microbatches=2, virtual_pipeline_size=2, **config)
    losses = [nn.functional.mse_loss(expected(x[n : n + 2]), y[n : n + 2]) for n in (0, 2)]
    (sum(losses) / 2).backward()
    torch.testing.assert_close(model.run_train(inputs=x, labels=y), losses)
    torch.testing.assert_close(layers[0].weight.grad, expected[0].weight.grad)


def test_a_checkpointed_layer_with_a_side_effect_stays_on_the_core(alone):
    whole, calls = tied(1), []
    expected = in_one_process(whole, tokens())
    whole.layers[0].register_forward_pre_hook(lambda *_: calls.append(1))
    model = NxDPPModel(whole, **AUTO)
    model.checkpoint_layers()
    with torch_neuronsim.profile() as profile:
        loss = model.run_train(**tokens())
    gradients = {name: x.grad for name, x in whole.named_parameters(remove_duplicate=False)}
    torch.testing.assert_close((loss, gradients), expected)
    assert len(calls) == 2
    # For each token, the layer's product runs four times and the head's three.
    assert profile.summary()["matmul_flops"] >= 2 * 32 * (4 * 8 * 8 + 3 * 8 * 64)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def by_value(x):
    return x if x.sum() > 0 else 2 * x


class Awkward(Tied):
    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        with torch.no_grad():
            fixed = self.scale * x
        x = self.layers[1](by_value(Reversed.apply(self.layers[0](x))) + fixed)
        return {"loss": nn.CrossEntropyLoss()(self.head(x).flatten(0, 1), labels.flatten())}


def test_awkward_code_between_the_layers(alone):
    model = Awkward(2)
    with pytest.raises(ValueError, match="autowrap_functions"):
        NxDPPModel(model, **AUTO)
    expected = in_one_process(model, tokens())
    loss = NxDPPModel(model, virtual_pipeline_size=2, autowrap_functions=[by_value], **AUTO).run_train(
        **tokens()
    )
    gradients = {name: x.grad for name, x in model.named_parameters(remove_duplicate=False)}
    torch.testing.assert_close((loss, gradients), expected)


@pytest.mark.long
@pytest.mark.parametrize("family", ["mistral", "qwen2", "gpt_neox", "opt", "gemma2", "bert"])
def test_other_hugging_face_models(alone, family):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=64, num_hidden_layers=2, **sizes)
    vars(config).update({name: 0.0 for name in vars(config) if "dropout" in name})
    model = transformers.AutoModelForCausalLM.from_config(config)
    layer = next(type(each[0]) for each in model.modules() if isinstance(each, nn.ModuleList))
    expected = in_one_process(model, tokens())
    with torch_neuronsim.profile() as profile:
        loss = NxDPPModel(model, layer, 2, 2, input_names=NAMES, auto_partition=True).run_train(**tokens())
    gradients = {name: x.grad for name, x in model.named_parameters(remove_duplicate=False)}
    torch.testing.assert_close((loss, gradients), expected)
    assert profile.summary()["host_ops"] == {}


def test_a_rank_knows_its_stages():
    config = AUTO | {"virtual_pipeline_size": 2, "num_microbatches": 2, "_fused_send_recv": True}
    for rank in range(2):
        with as_rank(2, rank, 1, 2):
            model = NxDPPModel(Tied(), _use_gloo_for_metadata_comm=True, **config)
            assert (model.get_current_stage(1), model.is_last_stage()) == (2 + rank, rank == 1)
            with pytest.raises(NotImplementedError, match="as_rank"):
                NxDPPModel(Tied(), _debug_mode=True, **config)


class Around(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.layer, self.code = nn.Linear(4, 4), code

    def forward(self, x):
        return self.code(self.layer, x).sum()


def around(code):
    return NxDPPModel(Around(code), nn.Linear, input_names=["x"], auto_partition=True)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (lambda layer, x: layer(x) + 2 * torch.randn(4), "same at every step"),
        (lambda layer, x: layer(x) * torch.ones(2, 4).bernoulli_(0.5)[0], "same at every step"),
        (lambda layer, x: layer(x if torch.rand([]) < 0.5 else -x), "same at every step"),
        (lambda layer, x: torch.autocast("cpu")(layer.__call__)(x), "autocast block"),
    ],
)
def test_what_tracing_would_lose_is_refused(alone, code, message):
    with pytest.raises(torch.fx.proxy.TraceError, match=message):
        around(code)


def test_a_block_that_turns_autocast_off_is_refused_only_under_autocast(alone):
    def code(layer, x):
        with torch.autocast("cpu", enabled=False):
            return layer(-x if torch.rand([]) < 0.0 else x)

    model, x = around(code), torch.ones(1, 4)
    torch.testing.assert_close(model.run_train(x=x), model.original_torch_module(x))
    with torch.autocast("cpu"), pytest.raises(RuntimeError, match="autocast block"):
        model.run_train(x=x)


def test_a_step_under_the_bf16_variable_is_predicted_as_bf16(monkeypatch):
    def figures(model):
        ids = torch.zeros(2, 4, dtype=torch.int64)
        summary = estimate_step(model, dict.fromkeys(NAMES, ids), transformer_layer_cls=Block).summary()
        return summary["hbm_bytes"]["weights"]

    wide = figures(Tied(1))
    monkeypatch.setenv("XLA_USE_BF16", "1")
    assert figures(Tied(1)) == wide / 2

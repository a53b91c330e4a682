"""Parallel layers and mappings on all their ranks, against the unsharded layers."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from support import assert_same, on_device
from torch_neuronsim import ProgramError, estimate
from torch_neuronsim.parallel import ColumnParallelLinear as Column
from torch_neuronsim.parallel import GQAQKVColumnParallelLinear as QKV
from torch_neuronsim.parallel import (
    InputChannelParallelConv2d,
    NxDParallelState,
    OutputChannelParallelConv2d,
    ParallelEmbedding,
    SPMDRank,
    as_rank,
    init_on_device,
    mappings,
    pad_model,
    parallel_state,
    shard_checkpoint,
    utils,
)
from torch_neuronsim.parallel import RowParallelLinear as Row
from torch_neuronsim.runtime.ranks import run_ranks

TP = 4
LOWEST = torch.finfo(torch.float32).min


def seeded(make):
    torch.manual_seed(0)
    return make()


def on_each_rank(make, tp=TP):
    models = []
    for rank in range(tp):
        with as_rank(tp, rank, tp):
            models.append(seeded(make))
    return models


def sharded(whole, model, tp=TP):
    with NxDParallelState(tp, 0, tp):
        return shard_checkpoint(whole, model)


def features(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


IDS = torch.tensor([[0, 9, 3, 3], [6, 1, 0, 7]])
WINDOW = {"stride": (2, 1), "padding": (1, 2), "dilation": 2}
MIRRORED = {"padding": "same", "padding_mode": "reflect"}

# The parallel model, the plain one, and an input.
CASES = {
    "column": (lambda: Column(6, 8), lambda: nn.Linear(6, 8), features(2, 3, 6)),
    "row": (lambda: Row(8, 6), lambda: nn.Linear(8, 6), features(3, 8)),
    "padded column": (
        lambda: Column(6, 9, pad=True, pad_alignment_size_per_rank=2),
        lambda: nn.Linear(6, 9),
        features(3, 6),
    ),
    "padded row": (lambda: Row(9, 6, bias=False, pad=True), lambda: nn.Linear(9, 6, False), features(3, 9)),
    "strided and padded pair": (
        lambda: nn.Sequential(
            Column(6, 10, gather_output=False, stride=2, pad=True),
            nn.GELU("tanh"),
            Row(10, 6, input_is_parallel=True, stride=2, pad=True),
        ),
        lambda: nn.Sequential(nn.Linear(6, 10), nn.GELU("tanh"), nn.Linear(10, 6)),
        features(3, 6),
    ),
    "reordered ranks": (
        lambda: nn.Sequential(
            Column(6, 8, rank_ordering=[2, 0, 3, 1]), Row(8, 6, rank_ordering=[1, 2, 3, 0])
        ),
        lambda: nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 6)),
        features(3, 6),
    ),
    "vocabulary": (
        lambda: ParallelEmbedding(10, 6, padding_idx=-3, scale_grad_by_freq=True, pad=True),
        lambda: nn.Embedding(10, 6, padding_idx=-3, scale_grad_by_freq=True),
        IDS,
    ),
    "embedding features": (
        lambda: ParallelEmbedding(10, 6, padding_idx=3, shard_across_embedding=True, pad=True),
        lambda: nn.Embedding(10, 6, padding_idx=3),
        IDS,
    ),
    "output channels": (
        lambda: OutputChannelParallelConv2d(3, 8, 3, **WINDOW),
        lambda: nn.Conv2d(3, 8, 3, **WINDOW),
        features(2, 3, 7, 6),
    ),
    "input channels": (
        lambda: InputChannelParallelConv2d(8, 3, (2, 3), **MIRRORED),
        lambda: nn.Conv2d(8, 3, (2, 3), **MIRRORED),
        features(8, 5, 6),
    ),
    "padded output channels": (
        lambda: OutputChannelParallelConv2d(3, 6, 3, partition_pad=True),
        lambda: nn.Conv2d(3, 6, 3),
        features(2, 3, 4, 4),
    ),
    "padded input channels": (
        lambda: InputChannelParallelConv2d(6, 3, 3, partition_pad=True),
        lambda: nn.Conv2d(6, 3, 3),
        features(2, 6, 4, 4),
    ),
    "convolution pair": (
        lambda: nn.Sequential(
            OutputChannelParallelConv2d(3, 8, 3, gather_output=False),
            InputChannelParallelConv2d(8, 3, 1, input_is_parallel=True),
        ),
        lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 3, 1)),
        features(1, 3, 5, 5),
    ),
}


@pytest.mark.parametrize("tp", [1, TP])
@pytest.mark.parametrize("case", CASES)
def test_initial_weights_outputs_and_gradients_equal_the_plain_layers(case, tp):
    make, plain, x = CASES[case]
    if (case, tp) == ("reordered ranks", 1):
        with pytest.raises(ValueError, match="rank_ordering"):
            on_each_rank(make, tp)
        return
    models, reference = on_each_rank(make, tp), seeded(plain)

    def step(model):
        given = x.clone().requires_grad_(x.is_floating_point())
        out = model(given).mul_(2)
        out.backward(features(*out.shape))
        return out, given.grad

    assert_same(run_ranks(lambda rank: step(models[rank]), range(tp)), [step(reference)] * tp)
    assert_same([model.state_dict() for model in models], sharded(reference.state_dict(), models[0], tp))
    shards = sharded(gradients(reference), models[0], tp)
    zero_padded = [{name: x.masked_fill(x == LOWEST, 0) for name, x in each.items()} for each in shards]
    assert_same([gradients(model) for model in models], zero_padded)


def with_one_compile(work, ranks=TP):
    """Rank 0 first compiles alone, since threads that miss Dynamo's cache together would each compile."""
    backward_too = torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
    with backward_too, pytest.raises(ProgramError, match="one rank alone"):
        work(0)
    with torch.compiler.set_stance("fail_on_recompile"):
        return run_ranks(work, range(ranks))


@pytest.mark.parametrize("case", CASES)
def test_one_graph_serves_all_ranks_on_the_device(case):
    make, plain, x = CASES[case]
    compiled = [on_device(model) for model in on_each_rank(make)]
    with torch.no_grad():
        assert_same(with_one_compile(lambda rank: compiled[rank](x)), [seeded(plain)(x)] * TP)


def test_one_graph_serves_all_sizes():
    models = on_each_rank(lambda: nn.Sequential(ParallelEmbedding(12, 6), Column(6, 8), Row(8, 6)))
    reference = seeded(lambda: nn.Sequential(nn.Embedding(12, 6), nn.Linear(6, 8), nn.Linear(8, 6)))
    compiled, longer = [on_device(model, dynamic=True) for model in models], IDS.repeat(2, 40)
    with torch.no_grad():
        assert_same(with_one_compile(lambda rank: compiled[rank](IDS)), [reference(IDS)] * TP)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same(run_ranks(lambda rank: compiled[rank](longer), range(TP)), [reference(longer)] * TP)


def test_a_rank_with_meta_weights_is_estimated_at_its_share_of_the_work():
    def flops(tp):
        with NxDParallelState(tp, 0, tp), init_on_device("meta"):
            model = nn.Sequential(Column(256, 1024), Row(1024, 256))
        summary = estimate(model, (torch.empty(128, 256),)).summary()
        assert not summary["host_ops"]
        return summary["matmul_flops"]

    assert flops(1) == TP * flops(TP)


class SequenceParallel(nn.Module):
    def __init__(self):
        super().__init__()
        along = {"sequence_parallel_enabled": True, "sequence_dimension": 1}
        self.embed = ParallelEmbedding(12, 6, **along)
        self.up = Column(6, 8, gather_output=False, **along)
        self.down = Row(8, 6, bias=False, input_is_parallel=True, **along)

    def forward(self, ids):
        return self.down(self.up(self.embed(ids)).tanh())


def plain_sequence():
    layers = {"embed": nn.Embedding(12, 6), "up": nn.Linear(6, 8), "down": nn.Linear(8, 6, bias=False)}
    return nn.ModuleDict(layers)


@pytest.mark.parametrize("prepare", [lambda model: model, on_device], ids=["eager", "compiled"])
def test_sequence_parallelism_trains(prepare):
    models, reference = on_each_rank(SequenceParallel), seeded(plain_sequence)
    want, grad = reference.down(reference.up(reference.embed(IDS)).tanh()), features(2, 4, 6)
    want.backward(grad)
    prepared = [prepare(model) for model in models]

    def step(rank):
        out = prepared[rank](IDS)
        out.backward(grad.chunk(TP, 1)[rank].contiguous())
        return out

    assert_same(torch.cat(with_one_compile(step), 1), want)
    assert_same([gradients(model) for model in models], sharded(gradients(reference), models[0]))


def test_a_graph_exported_on_one_rank_serves_the_others():
    models, reference = on_each_rank(SequenceParallel), seeded(plain_sequence)
    program = torch.export.export(models[0], (IDS,))
    copies = [copy.deepcopy(program.module()) for _ in models]
    for module, model in zip(copies, models, strict=True):
        module.load_state_dict(model.state_dict())
    with torch.no_grad():
        got = run_ranks(lambda rank: copies[rank](IDS), range(TP))
        assert_same(torch.cat(got, 1), reference.down(reference.up(reference.embed(IDS)).tanh()))


def test_a_sequence_parallel_embedding_puts_the_sequence_first_by_default():
    models = on_each_rank(lambda: ParallelEmbedding(12, 6, sequence_parallel_enabled=True))
    got = run_ranks(lambda rank: models[rank](IDS), range(TP))
    assert_same(torch.cat(got), seeded(lambda: nn.Embedding(12, 6))(IDS).transpose(0, 1))


def same(parts):
    return list(parts)


def summed(parts):
    return [sum(parts)] * len(parts)


def gathered(dim):
    return lambda parts: [torch.cat(list(parts), dim)] * len(parts)


def own(dim, first=same):
    return lambda parts: [part.chunk(len(parts), dim)[rank] for rank, part in enumerate(first(parts))]


MAPPINGS = [
    (mappings.copy_to_tensor_model_parallel_region, (), same, summed),
    (mappings.reduce_from_tensor_model_parallel_region, (), summed, same),
    (mappings.scatter_to_tensor_model_parallel_region, (), own(-1), gathered(-1)),
    (mappings.gather_from_tensor_model_parallel_region, (), gathered(-1), own(-1)),
    (mappings.scatter_to_sequence_parallel_region, (), own(0), gathered(0)),
    (mappings.gather_from_sequence_parallel_region, (), gathered(0), own(0, summed)),
    (mappings.gather_from_sequence_parallel_region, (1, False), gathered(1), own(1)),
    (mappings.reduce_scatter_to_sequence_parallel_region, (1,), own(1, summed), gathered(1)),
]


@pytest.mark.parametrize("prepare", [lambda fn: fn, on_device], ids=["eager", "compiled"])
def test_mappings_forward_and_backward(prepare):
    parts = features(2, 4, 2, 6)
    outputs = [forward(parts) for _, _, forward, _ in MAPPINGS]
    grads = [features(2, *each[0].shape) for each in outputs]
    every = prepare(lambda xs: [row[0](x, *row[1]) * 1 for row, x in zip(MAPPINGS, xs, strict=True)])

    def step(rank):
        xs = [parts[rank].clone().requires_grad_() for _ in MAPPINGS]
        outs = every(xs)
        return outs, torch.autograd.grad(outs, xs, [grad[rank] for grad in grads])

    with NxDParallelState(2, 0, 2):
        results = with_one_compile(step, 2)
    for rank, (outs, got) in enumerate(results):
        assert_same(outs, [each[rank] for each in outputs])
        assert_same(got, [row[3](grad)[rank] for row, grad in zip(MAPPINGS, grads, strict=True)])


def test_a_mapping_follows_the_state_and_takes_other_groups():
    x = features(4, 2)
    gather = on_device(lambda x, group: mappings.gather_from_tensor_model_parallel_region(x, group))
    for tp in (2, 4):
        with NxDParallelState(4, 0, tp):
            assert_same(with_one_compile(lambda rank: gather(x[rank], None))[0], x[:tp].flatten())
    with NxDParallelState(4, 0, 2):
        group = parallel_state.get_data_parallel_group()
        assert_same(with_one_compile(lambda rank: gather(x[rank], group))[3], x[1::2].flatten())
        other = parallel_state.get_tensor_model_parallel_group()
        assert_same(with_one_compile(lambda rank: gather(x[rank], other))[3], x[2:].flatten())
        with pytest.raises(ValueError, match="tile the world"):
            mappings.reduce_from_tensor_model_parallel_region(x, dist.new_group([0, 3]))
        with pytest.raises(RuntimeError, match="not divisible"):
            mappings.reduce_scatter_to_sequence_parallel_region(x[:3])


@pytest.mark.parametrize("fuse", [True, False])
def test_grouped_query_projections_repeat_keys_and_values(fuse):
    models = on_each_rank(lambda: QKV(6, [8, 2], kv_size_multiplier=2, fuse_qkv=fuse))
    q, k, v = seeded(lambda: [nn.Linear(6, size) for size in (8, 2, 2)])
    x = features(3, 6)

    def step(project):
        given = x.clone().requires_grad_()
        outs = project(given)
        torch.cat(outs, -1).backward(features(3, 16))
        return outs, given.grad

    def checkpoint(read):
        layers = {"q": q, "k": k, "v": v}
        return {f"{kind}_{name}": read(p) for name in layers for kind, p in layers[name].named_parameters()}

    want = step(lambda x: (q(x), k(x).repeat(1, 2), v(x).repeat(1, 2)))
    assert_same(run_ranks(lambda rank: step(models[rank]), range(TP)), [want] * TP)
    assert_same([gradients(model) for model in models], sharded(checkpoint(lambda p: p.grad), models[0]))
    fused = {
        f"{kind}_qkv": torch.cat([getattr(each, kind) for each in (q, k, v)]) for kind in ("weight", "bias")
    }
    assert_same([model.state_dict() for model in models], sharded(fused, models[0]))
    compiled = [on_device(model) for model in models]
    with torch.no_grad():
        assert_same(with_one_compile(lambda rank: compiled[rank](x)), [want[0]] * TP)


class Attention(nn.Module):
    def __init__(self, qkv, out):
        super().__init__()
        self.qkv, self.out = qkv, out

    def forward(self, x):
        heads = [part.unflatten(-1, (-1, 4)).transpose(0, 1) for part in self.qkv(x).chunk(3, -1)]
        return self.out(F.scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1))


def test_pad_model_adds_whole_heads_that_change_nothing():
    hooked = []

    def make():
        attention = Attention(
            Column(12, 36, gather_output=False, stride=3), Row(12, 12, input_is_parallel=True)
        )
        model = nn.Sequential(attention, Column(12, 4))
        return pad_model(model, 2, 3, [Attention], lambda *args: hooked.append(args))

    reference = nn.Sequential(Attention(nn.Linear(12, 36), nn.Linear(12, 12)), nn.Linear(12, 4))
    models, x = on_each_rank(make, 2), features(5, 12)
    for model, shard in zip(models, sharded(reference.state_dict(), models[0], 2), strict=True):
        model.load_state_dict(shard)
    assert models[0][0].qkv.weight.shape == (24, 12)
    assert hooked == [(model[0], 4 / 3) for model in models]
    assert_same(run_ranks(lambda rank: models[rank](x), range(2)), [reference(x)] * 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("kept", [{"gather_output": False}, {"keep_padded_output": True}])
def test_a_padded_logit_takes_no_share_of_a_softmax(kept, dtype):
    plain, x = seeded(lambda: nn.Linear(6, 9)), features(3, 6)
    layers = on_each_rank(lambda: Column(6, 9, pad=True, dtype=dtype, **kept))
    for layer, shard in zip(layers, sharded(plain.state_dict(), layers[0]), strict=True):
        assert_same(layer.bias.detach(), shard["bias"].to(dtype))
    parts = run_ranks(lambda rank: layers[rank](x.to(dtype)), range(TP))
    logits = parts[0] if "keep_padded_output" in kept else torch.cat(parts, -1)
    assert_same(logits.float().softmax(-1), F.pad(plain(x).softmax(-1), (0, 3)), rtol=0, atol=1e-3)


def test_a_layers_own_hook_pads_a_checkpoint():
    with as_rank(TP, 0, TP):
        layer = Column(2, 3, pad=True, gather_output=False)
    state = {"head.weight": torch.ones(3, 2), "head.bias": torch.ones(3)}
    for key in state:
        layer.preshard_hook(state, key)
    assert state["head.weight"][:, 0].tolist() == [1, 1, 1, 0]
    assert state["head.bias"].tolist() == [1, 1, 1, LOWEST]


@pytest.mark.parametrize("gather", [True, False])
def test_slice_indices_pick_from_each_share(gather):
    models = on_each_rank(
        lambda: (Column(6, 12, gather_output=gather), Row(12, 5, input_is_parallel=not gather))
    )
    up, down = seeded(lambda: (nn.Linear(6, 12), nn.Linear(12, 5)))
    x, picked = features(3, 6), torch.tensor([2, 0])
    got = run_ranks(lambda rank: models[rank][1](models[rank][0](x, picked), picked), range(TP))
    assert_same(got, [down(up(x) * torch.tensor([1, 0, 1]).repeat(TP))] * TP)


def test_a_marked_parameter_follows_its_rank_ordering():
    model = nn.ParameterDict({"scale": nn.Parameter(torch.empty(1))})
    with as_rank(TP, 0, TP):
        utils.set_tensor_model_parallel_attributes(model["scale"], True, 0, 1, rank_ordering=[2, 0, 3, 1])
        assert SPMDRank(TP, tensor_model_parallel_size=2).tensor_model_parallel_size == 2
    assert [each["scale"].item() for each in sharded({"scale": torch.arange(4.0)}, model)] == [2, 0, 3, 1]


def test_a_reduce_scatter_gathers_its_gradient_in_the_given_dtype():
    def gradient(rank):
        x = torch.ones(TP, requires_grad=True)
        out = mappings.reduce_scatter_to_sequence_parallel_region(x, dtype=torch.bfloat16)
        return torch.autograd.grad(out, x, torch.tensor([1.001 + rank]))[0].tolist()

    with as_rank(TP, 0, TP):
        assert run_ranks(gradient, range(TP)) == [[1, 2, 3, 4]] * TP


def test_collectives_and_biases_can_be_left_to_the_caller():
    x, reference = features(3, 8), seeded(lambda: nn.Linear(8, 4))
    parts = [row(x) for row in on_each_rank(lambda: Row(8, 4, reduce_output=False, skip_bias_add=True), 1)]
    assert_same(parts, [(x @ reference.weight.T, reference.bias)])
    rows = on_each_rank(lambda: Row(8, 4, input_is_parallel=True, reduce_output=False, skip_bias_add=True))
    assert_same(sum(row(part)[0] for row, part in zip(rows, x.chunk(TP, 1), strict=True)), parts[0][0])
    tables = on_each_rank(lambda: ParallelEmbedding(12, 6, collect_output=False))
    partial = run_ranks(lambda rank: tables[rank](IDS), range(TP))
    assert_same(sum(partial), seeded(lambda: nn.Embedding(12, 6))(IDS))


def test_shards_carry_their_attributes_and_can_be_drawn_again():
    with as_rank(2, 1, 2):
        layer = Column(3, 8, gather_output=False, stride=2, keep_master_weight=True, dtype=torch.bfloat16)
        assert SPMDRank(2).get_rank().tolist() == [1]
        assert not hasattr(Row(4, 4).bias, "tensor_model_parallel")
    marks = {"tensor_model_parallel": True, "partition_dim": 0, "partition_stride": 2, "num_partitions": 2}
    assert vars(layer.weight) == vars(layer.bias) == marks
    seeded(layer.init_weight_cpu)
    assert_same(layer.master_weight, seeded(lambda: nn.Linear(3, 8)).weight.bfloat16())
    assert_same(layer.weight, layer.master_weight[[2, 3, 6, 7]])


@pytest.mark.parametrize(
    ("error", "message", "misuse"),
    [
        (AssertionError, "not divisible", lambda: Column(4, 6)),
        (AssertionError, "not divisible", lambda: Row(6, 4)),
        (AssertionError, "not divisible", lambda: ParallelEmbedding(6, 4)),
        (AssertionError, "must divide", lambda: QKV(4, [8, 4], kv_size_multiplier=3)),
        (AssertionError, "not divisible", lambda: QKV(4, [8, 1], kv_size_multiplier=2)),
        (RuntimeError, "input_is_parallel", lambda: Row(4, 4, sequence_parallel_enabled=True)),
        (ValueError, "gather_output", lambda: Column(4, 6, stride=2, pad=True)),
        (NotImplementedError, "groups", lambda: OutputChannelParallelConv2d(4, 4, 1, groups=2)),
        (NotImplementedError, "grouped-query", lambda: pad_model(QKV(4, [12, 4]), 4, 3)),
    ],
)
def test_misuse_is_refused(error, message, misuse):
    with NxDParallelState(TP, 0, TP), pytest.raises(error, match=message):
        misuse()


def test_a_sequence_parallel_column_warns_of_its_default_and_cannot_gather():
    with NxDParallelState(TP, 0, TP), pytest.warns(UserWarning, match="sequence_dimension"):
        layer = Column(4, 4, sequence_parallel_enabled=True)
    with pytest.raises(AssertionError, match="gather_output"):
        layer(torch.ones(1, 4))

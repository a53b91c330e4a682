"""Sharding a whole checkpoint, and checkpoints with a folder for each rank."""

import argparse
import copy
from fractions import Fraction
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from support import assert_same
from torch_neuronsim.parallel import (
    ColumnParallelLinear,
    NxDParallelState,
    ParallelEmbedding,
    RowParallelLinear,
    as_rank,
    init_on_device,
    load,
    save,
    shard_checkpoint,
    utils,
)

FILE = "tp_rank_01_pp_rank_00/checkpoint.pt"


def model():
    return nn.Sequential(ColumnParallelLinear(3, 8, stride=2), RowParallelLinear(8, 3), nn.LayerNorm(3))


def whole():
    return nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 3), nn.LayerNorm(3)).state_dict()


def second_shard(full):
    return full | {"0.weight": full["0.weight"][[2, 3, 6, 7]], "1.weight": full["1.weight"][:, 4:]}


@pytest.fixture
def second_rank():
    with as_rank(2, 1, 2):
        yield


def test_shards_are_returned_and_written(second_rank, tmp_path):
    with init_on_device("meta"):
        rules = copy.deepcopy(model())
    full, folder = whole(), tmp_path / "new"
    with pytest.warns(UserWarning, match="stray"):
        shards = shard_checkpoint(full | {"stray": torch.ones(1)}, rules, start_rank=1, serialize_path=folder)
    assert_same(shards, [second_shard(full)])
    [file] = folder.iterdir()
    assert file.name == "tp1_sharded_checkpoint.safetensors"
    assert_same(safetensors.torch.load_file(file), shards[0])


def test_ties_rank_numbers_and_marked_parameters(second_rank, tmp_path):
    embed = ParallelEmbedding(4, 3, use_spmd_rank=True)
    rules = nn.ModuleDict({"embed": embed, "head": nn.Linear(3, 2, bias=False), "own": nn.Linear(2, 3)})
    rules.head.weight = embed.weight
    utils.set_tensor_model_parallel_attributes(rules.own.weight, True, 1)
    full = {"embed.weight": torch.randn(4, 3), "own.weight": torch.randn(3, 4), "own.bias": torch.randn(3)}
    want = full | dict.fromkeys(["embed.weight", "head.weight"], full["embed.weight"][2:])
    want |= {"own.weight": full["own.weight"][:, 2:], "embed.rank_util.rank": torch.tensor([1]).int()}
    assert_same(shard_checkpoint(full, rules, serialize_path=tmp_path)[1], want)


def test_a_hook_rewrites_entries_and_hides_those_of_its_children(second_rank):
    rules, full = nn.ModuleDict({"block": model()}), whole()
    rules.block.preshard_hook = lambda state, key: state.update(
        {key.replace("weight", name): state.pop(name) for name in full}
    )
    rules.block[0].preshard_hook = lambda state, key: state.clear()
    assert_same(shard_checkpoint(full, rules)[1], {f"block.{k}": x for k, x in second_shard(full).items()})
    assert "0.weight" in full


def test_what_does_not_fit_is_listed_by_key(tmp_path):
    with NxDParallelState(2, 0, 2):
        rules, full = model(), whole() | {"0.weight": torch.ones(6, 3), "2.bias": torch.ones(4)}
        del full["1.bias"]
        listed = r"(?s)0.weight: expected shape \[8, 3\], found \[6, 3\].*1.bias: missing.*2.bias"
        with pytest.raises(RuntimeError, match=listed):
            shard_checkpoint(full, rules, serialize_path=tmp_path)
        for ranks in ((-1, 0), (1, 0), (0, 2)):
            with pytest.raises(AssertionError, match="start_rank"):
                shard_checkpoint(whole(), rules, *ranks)
    with NxDParallelState(4, 0, 4), pytest.raises(RuntimeError, match="for 2 ranks"):
        shard_checkpoint(whole(), rules)
    with pytest.raises(AssertionError, match="not initialized"):
        shard_checkpoint(whole(), rules)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("xser", [False, True])
def test_a_rank_loads_what_it_saved(second_rank, tmp_path, xser):
    first, second, rest = model(), model(), {"step": 3, "flags": argparse.Namespace(lr=0.1)}
    for source in (second, first):
        save(state_dict={"model": source.state_dict(), **rest}, save_dir=tmp_path, save_xser=xser)
    assert load(load_dir=tmp_path, model=second, load_xser=xser) == rest
    assert_same(second.state_dict(), first.state_dict())
    if xser:
        assert len(list((tmp_path / f"{FILE}.tensors").iterdir())) == len(first.state_dict())
        with pytest.raises(RuntimeError, match="load_xser=True"):
            load(tmp_path)


def test_optimizers_narrow_floats_and_plain_torch_load(second_rank, tmp_path):
    layers = model()
    save({"optimizer": torch.optim.SGD(layers.parameters(), lr=0.5).state_dict()}, tmp_path)
    load(tmp_path, model_or_optimizer=(sgd := torch.optim.SGD(layers.parameters())), model_key="optimizer")
    assert sgd.param_groups[0]["lr"] == 0.5
    save(layers.state_dict(), tmp_path, down_cast_bf16=True)
    assert_same(torch.load(tmp_path / FILE), layers.bfloat16().state_dict())


def test_only_the_first_data_parallel_rank_writes_unless_asked(tmp_path):
    with as_rank(4, 3, 2):
        save({"step": 1}, tmp_path)
        save({"step": 2}, tmp_path, master_dp_only=False)
        assert load(tmp_path, master_dp_only=False) == {"step": 2}
    assert [folder.name for folder in tmp_path.iterdir()] == ["tp_rank_01_pp_rank_00_dp_rank_01"]


def test_a_whole_checkpoint_is_cut_for_this_rank(second_rank, tmp_path):
    torch.save(full := whole(), path := tmp_path / "whole.pt")
    load(path, layers := model(), model_key=None, sharded=False)
    assert_same(layers.state_dict(), second_shard(full))
    with pytest.raises(AssertionError, match="pass the model"):
        load(path, sharded=False)
    with pytest.raises(KeyError, match="model_key=None"):
        load(path, layers, sharded=False)


def test_a_failed_load_changes_nothing(second_rank, tmp_path):
    save({"model": model().state_dict() | {"2.bias": torch.ones(9)}}, tmp_path)
    before = copy.deepcopy((layers := model()).state_dict())
    with pytest.raises(RuntimeError, match=r"2\.bias"):
        load(tmp_path, layers)
    assert_same(layers.state_dict(), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content[: len(content) // 2], "cut short"),
        (lambda content: content.replace(b"step", b"stop"), "checksum"),
        (lambda content: content.replace(b"checkpoint 1", b"checkpoint 2"), "newer"),
    ],
)
def test_a_changed_file_is_refused_by_name(second_rank, tmp_path, change, message):
    save({"step": torch.ones(3)}, tmp_path)
    (tmp_path / FILE).write_bytes(change((tmp_path / FILE).read_bytes()))
    with pytest.raises(RuntimeError, match=f"{FILE}.*{message}"):
        load(tmp_path)


def test_classes_in_a_file_load_only_if_trusted(second_rank, tmp_path):
    with pytest.warns(UserWarning, match="Fraction"):
        save({"share": Fraction(1, 3)}, tmp_path)
    with pytest.raises(RuntimeError, match="add_safe_globals"):
        load(tmp_path, weights_only=False)
    with torch.serialization.safe_globals([Fraction]):
        assert load(tmp_path) == {"share": Fraction(1, 3)}


def test_format_1_still_opens(second_rank):
    checkpoint = load(Path(__file__).parents[1] / "fixtures/rank_checkpoint_v1", load_xser=True)
    assert_same(checkpoint, {"model": {"weight": torch.arange(4.0)}, "step": 3})

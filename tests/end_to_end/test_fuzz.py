"""Our loaders, on seeded random damage. Each gives the right result or a clear error."""

import random

import pytest
import torch
from torch import nn

from support import assert_same, on_device
from torch_neuronsim import TARGETS, OptionError, PluginError, load_target
from torch_neuronsim.aot import FormatError, archive
from torch_neuronsim.aot.capture import capture
from torch_neuronsim.aot.executable import Executable
from torch_neuronsim.extensions.toolchain import load_toolchain
from torch_neuronsim.options import Options

ODD_VALUES = [None, True, -1, 0, 3, 2**70, 0.5, float("nan"), "", "x", [], {}, [[]]]


def rounds(quick, long):
    return pytest.mark.parametrize(
        "seeds", [range(quick), pytest.param(range(quick, long), marks=pytest.mark.long)]
    )


def parts(item):
    return (
        item.items() if isinstance(item, dict) else enumerate(item) if isinstance(item, list | tuple) else ()
    )


def places(item, path=()):
    for key, part in parts(item):
        yield (*path, key), part
        yield from places(part, (*path, key))


def mutated(content, seed):
    """Plain data with one part removed, or replaced by an odd value or by another part."""
    choose, every = random.Random(seed).choice, list(places(content))
    target, _ = choose(every)
    replacement = choose([[], [choose(ODD_VALUES)], [choose(ODD_VALUES)], [choose(every)[1]]])

    def rebuilt(item, path):
        if path != target[: len(path)]:
            return [item]
        if path == target:
            return replacement
        pairs = [(key, new) for key, part in parts(item) for new in rebuilt(part, (*path, key))]
        return [dict(pairs) if isinstance(item, dict) else type(item)(new for _, new in pairs)]

    return rebuilt(content, ())[0]


def damaged(content, seed):
    """Bytes with a stretch cut out, repeated or overwritten."""
    draw = random.Random(seed)
    start = draw.randrange(len(content))
    stop = draw.choice([start + 1, start + draw.randrange(1, 20), len(content)])
    middle = draw.choice([b"", content[start:stop] * 2, draw.randbytes(stop - start)])
    return content[:start] + middle + content[stop:]


@rounds(15, 500)
def test_cache_entries(seeds, cache_root):
    x, function = torch.randn(5, 7), lambda x: (x @ x.T).softmax(-1) * 2
    on_device(function)(x)
    entries = {path: path.read_bytes() for path in sorted(cache_root.rglob("*.entry"))}
    for seed in seeds:
        path = random.Random(seed).choice(list(entries))
        path.write_bytes(damaged(entries[path], seed))
        torch.compiler.reset()
        assert_same(on_device(function)(x), function(x))


@rounds(500, 20_000)
def test_compiler_flags(seeds):
    flags = ["--target", "--auto-cast", "--auto-cast-type", "--lnc", "-lnc", "-O1", "--model-type", "--", "-"]
    values = [
        "trn1",
        "trn2",
        "all",
        "none",
        "bf16",
        "2",
        "1",
        "3",
        "-1",
        "²",
        "٢",
        "",
        "'",
        '"',
        "\\",
        "=",
        "\0",
    ]
    for seed in seeds:
        draw = random.Random(seed)
        words = [
            draw.choice(flags) + draw.choice(["=", " ", ""]) + draw.choice(values)
            for _ in range(draw.randrange(4))
        ]
        try:
            options = Options.parse({"compiler_args": draw.choice([words, " ".join(words)])})
            target = load_toolchain(options).target
        except OptionError:
            continue
        assert target.name == "trn2" or any(word.startswith("--target") and "trn1" in word for word in words)
        assert options.auto_cast == "none" or any("all" in word for word in words)


@rounds(300, 10_000)
def test_options(seeds):
    given = vars(Options()) | {"buckets": {"x": {0: [4, 8], 1: "pow2"}}, "pad_values": {"x": 0}}
    given |= {"ops_to_partition": ["aten::add"], "disable": ["fuse"], "compiler_args": ["--target=trn1"]}
    for seed in seeds:
        changed = mutated(given, seed)
        try:
            load_toolchain(Options.parse(changed))
        except (OptionError, PluginError) as error:
            assert str(error).count(" ") > 3, changed


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total += (y := self.layer(x).softmax(-1)).sum(0)
        return {"y": y[:, 1:] * 2}


@rounds(40, 1500)
def test_saved_models_that_are_wrong_behind_a_right_checksum(seeds):
    """What loads may be another model than was saved, so it must run, or say what it was traced for."""
    model, x = Counting(), torch.randn(5, 4)
    saved = Executable(capture(model, (x,), dynamic_shapes={"x": {0: torch.export.Dim.AUTO}}), lazy=True)
    with (
        archive.unpacked(saved.to_bytes(), "executable", "") as outer,
        archive.unpacked(outer["graph"], "graph", "") as graph,
    ):
        content = outer | {"graph": graph}
    for seed in seeds:
        changed = mutated(content, seed)
        if isinstance(changed.get("graph"), dict):
            changed["graph"] = archive.pack("graph", changed["graph"])
        try:
            loaded = Executable.from_bytes(archive.pack("executable", changed), "a.bin")
            loaded.captured.unflatten(loaded.run(model.state_dict(), {"total": torch.zeros(3)}, [x]))
        except FormatError as error:
            assert str(error).startswith(("a.bin cannot be loaded: ", "The saved model's graph")), seed
        except RuntimeError as error:
            assert "trace" in str(error), seed


@rounds(500, 20_000)
def test_target_files(seeds, tmp_path):
    text = b'base = "trn1"\nname = "mine"\nhbm_bytes = 8e9\ndma_issue_ns = 300\n[scale]\ntensor_ghz = 2.5\n'
    path, plain = tmp_path / "chip.toml", TARGETS[0]
    for seed in seeds:
        path.write_bytes(damaged(text, seed))
        try:
            chip = load_target(path)
        except ValueError as error:
            assert str(path) in str(error), seed
            continue
        changed = {key for key, value in vars(chip).items() if value != getattr(plain, key)}
        assert changed <= {"name", "calibrated", "hbm_bytes", "dma_issue_ns", "tensor_ghz"}, seed
        assert chip.hbm_bytes > 0 and 0 < chip.tensor_ghz < float("inf"), seed

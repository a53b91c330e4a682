"""The disk cache: what makes a hit and a miss, and what it survives."""

import json
import os
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import torch_neuronsim
from support import assert_same, check, check_gradients, on_device
from torch_neuronsim import FallbackWarning, GraphPass, envelope
from torch_neuronsim.cache import pickling, store
from torch_neuronsim.cache.store import Store
from torch_neuronsim.runtime import regions

SCRIPT = """
import json, torch, torch_neuronsim
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 9), torch.nn.LayerNorm(9), torch.nn.Softmax(-1))
compiled, x = torch.compile(model, backend="neuronsim", dynamic=True), torch.randn(5, 8)
with torch_neuronsim.profile() as profile:
    got, want = (torch.autograd.grad(f(x)[:, 0].sum(), [*model.parameters()]) for f in (compiled, model))
torch.testing.assert_close(got, want)
print(json.dumps([torch_neuronsim.stats(), profile.summary()]))
"""


@torch.library.custom_op("neuronsim_tests::elsewhere", mutates_args=())
def elsewhere(x: torch.Tensor) -> torch.Tensor:
    return x + 1


elsewhere.register_fake(torch.empty_like)


def network(x):
    return (x @ x.T).softmax(-1) * 2


def entries(root):
    return sorted(root.rglob("*.entry"))


def tally(counted):
    return counted()["cache_misses"], counted()["cache_hits"]


@pytest.mark.long
def test_processes_share_a_folder_and_a_later_one_misses_nothing():
    def start(seed):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment, stdout=subprocess.PIPE)

    together = [json.loads(each.communicate()[0]) for each in (start("1"), start("2"))]
    stats, summary = json.loads(start("3").communicate()[0])
    assert sum(each["cache_misses"] for each, _ in together) >= 2
    assert (stats["cache_misses"], stats["cache_hits"]) == (0, 2)
    assert summary in [each for _, each in together]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_hit_compiles_and_binds_nothing(counted, monkeypatch, dynamic):
    x = torch.randn(5, 8)
    cold = check_gradients(network, x, dynamic=dynamic)
    monkeypatch.setattr(regions, "bind_region", lambda *_: pytest.fail("a program was bound"))
    assert check_gradients(network, x, dynamic=dynamic) == cold
    assert tally(counted) == (2, 2)


def test_graphs_that_differ_in_anything_miss(counted):
    x, y = torch.randn(4, 4), torch.randn(4, 4)
    cases = [
        (lambda x, y: (x - y) * x, x, y),
        (lambda x, y: (x - y) * y, x, y),
        (lambda x, y: (x - y) * y, x.T, y),
        (lambda x, y: (x - y) * y, x.half(), y.half()),
        (lambda x: x * torch.tensor([1.0, 2, 3, 4]), x),
        (lambda x: x * torch.tensor([1.0, 2, 3, 5]), x),
        (lambda x: 1 / (x * 0.0), x),
        (lambda x: 1 / (x * -0.0), x),
        (torch.exp, x),
        (torch.exp, nn.Parameter(x, requires_grad=False)),
    ]
    for case in cases:
        check(*case)
    check(torch.exp, x, target="trn1")
    check(torch.exp, x, auto_cast_type="fp16")
    check(torch.exp, x, disable=["fuse"])
    assert tally(counted) == (len(cases) + 3, 0)
    for case in cases:
        check(*case)
    assert tally(counted) == (len(cases) + 3, len(cases))


def test_a_plan_for_short_rows_is_not_used_where_rows_may_be_long(counted):
    for most in (100, 100_000):
        torch.compiler.reset()
        compiled, x = on_device(lambda x: x.softmax(-1)), torch.randn(3, 50)
        torch._dynamo.mark_dynamic(x, 1, min=4, max=most)
        for given in (x, torch.randn(3, most)):
            assert_same(compiled(given), given.softmax(-1))
    assert tally(counted) == (2, 0)


def test_a_hit_reads_the_live_weights(counted):
    x = torch.randn(3, 8)
    for _ in range(2):
        check(nn.Sequential(nn.Linear(8, 9), nn.BatchNorm1d(9)).eval().requires_grad_(False), x)
    assert tally(counted) == (1, 1)


def scaling(factor):
    def scale(module, context):
        (node,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor)
        node.update_arg(1, factor)

    return GraphPass("scale", scale)


def test_a_changed_plugin_misses(counted):
    for factor in (3, 4, 3):
        torch.compiler.reset()
        assert on_device(lambda x: x * 2, plugins=[scaling(factor)])(torch.ones(1)) == factor
    assert tally(counted) == (2, 1)


def test_a_hit_names_the_lines_of_the_model_at_hand(counted):
    def first(x):
        return elsewhere(x.exp())

    def second(x):
        return elsewhere(x.exp())

    for function in (first, second):
        with pytest.warns(FallbackWarning, match=f"test_cache.py:{function.__code__.co_firstlineno + 1}\\)"):
            check(function, torch.randn(3), fallback="warn")
    assert tally(counted) == (1, 1)


def test_a_fault_in_a_cached_program_names_the_line_of_the_model_at_hand(counted):
    def first(x, index):
        return x[index]

    def second(x, index):
        return x[index]

    for function in (first, second):
        with pytest.raises(IndexError, match=f"test_cache.py:{function.__code__.co_firstlineno + 1}$"):
            on_device(function)(torch.randn(3), torch.tensor([7]))
    assert tally(counted) == (1, 1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
        lambda content: envelope.wrap(store.VERSION + 1, *envelope.unwrap(content, store.VERSION, "")),
    ],
)
def test_damaged_entries_are_rebuilt(counted, cache_root, damage):
    x = torch.randn(5, 8)
    check(network, x)
    for path in entries(cache_root):
        path.write_bytes(damage(path.read_bytes()))
    check(network, x)
    check(network, x)
    assert tally(counted) == (2, 1)


def test_any_one_entry_may_be_evicted(cache_root):
    x = torch.randn(5, 8)
    summary = check(network, x)
    for path in entries(cache_root):
        path.unlink()
        assert check(network, x) == summary


def test_an_entry_cannot_name_other_functions_or_classes():
    assert pickling.loads(pickle.dumps([torch.float16, slice(1, 2)])) == [torch.float16, slice(1, 2)]
    for named in (os.getcwd, subprocess.Popen, Store.from_environment):
        assert pickling.loads(pickle.dumps(named)) is None


def test_what_cannot_be_stored_is_a_miss_that_works(counted, cache_root):
    def choose(x):
        return torch.cond(x.sum() > 0, lambda x: x.double().exp().float(), torch.neg, (x,))

    for _ in range(2):
        check(choose, torch.randn(3), fallback="allow")
    assert tally(counted) == (2, 0) and not entries(cache_root)


def test_the_cache_can_be_switched_off_and_a_dump_needs_a_real_compile(counted, cache_root, tmp_path):
    x = torch.randn(3)
    check(torch.exp, x, cache=False)
    assert not entries(cache_root)
    check(torch.exp, x)
    check(torch.exp, x, dump_dir=tmp_path)
    assert tally(counted) == (1, 0) and any(tmp_path.rglob("kernel_*.py"))


def test_estimates_use_the_cache(counted):
    def scaled(x):
        return network(x) * torch.tensor([1.0, 2, 3])

    x = torch.randn(3, 8)
    cold, warm = (torch_neuronsim.estimate(scaled, (x,)).summary() for _ in range(2))
    assert cold == warm == check(scaled, x, fallback="warn")
    assert counted()["cache_hits"] >= 1


def test_an_unwritable_folder_gives_one_warning(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NEURONSIM_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(torch.exp, torch.randn(3))
        check(network, torch.randn(3, 4))
    assert sum("cannot be written" in str(each.message) for each in caught) == 1


def test_eviction_keeps_to_the_cap_and_spares_what_is_used_or_not_ours(monkeypatch, cache_root):
    monkeypatch.setenv("NEURONSIM_CACHE_MAX_MB", "0.1")
    folder, keys = Store.from_environment(), [f"{n:040x}"[::-1] for n in range(100)]
    (cache_root / "00").mkdir()
    (notes := cache_root / "00" / "notes.txt").write_text("mine")
    for age, key in enumerate(keys):
        folder.write(key, os.urandom(5000))
        os.utime(next(cache_root.rglob(f"{key}*")), (age, age))
        assert folder.read(keys[0]) is not None
        assert sum(path.stat().st_size for path in entries(cache_root)) <= 0.1 * 2**20
    assert folder.read(keys[1]) is None and folder.read(keys[-2]) is not None and notes.exists()


def test_a_bad_cap_is_refused(monkeypatch):
    monkeypatch.setenv("NEURONSIM_CACHE_MAX_MB", "1 GB")
    with pytest.raises(Exception, match="number of megabytes"):
        check(torch.exp, torch.randn(3))

"""Finding plugins, switching them, ordering their passes, and knowing when they changed."""

import importlib
import itertools
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

import torch_neuronsim
import torch_neuronsim.nki.language as nl
from support import assert_same, on_device
from torch_neuronsim import GraphPass, Lowering, OptionError, PluginError, ProgramPass, hookimpl, use_plugins
from torch_neuronsim.extensions.toolchain import load_toolchain
from torch_neuronsim.options import Options

aten = torch.ops.aten

SWAP = """
import torch
from torch_neuronsim import GraphPass, hookimpl

def run(module, context):
    from .choice import FUNCTION
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
        node.target = FUNCTION

@hookimpl
def neuronsim_graph_passes():
    return [GraphPass("swap", run)]
"""


def toolchain(*plugins, **options):
    return load_toolchain(Options(plugins=plugins, **options))


def vendor(name, **answers):
    hooks = {f"neuronsim_{hook}": hookimpl(answering(answer)) for hook, answer in answers.items()}
    return SimpleNamespace(name=name, **hooks)


def answering(answer):
    return lambda: answer


def idle(name, kind=GraphPass, **order):
    return kind(name, lambda *_: None, **order)


def names(passes):
    return [each.name for each in passes]


def tanh(x, **options):
    torch.compiler.reset()
    return on_device(lambda x: x.tanh(), **options)(x)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out the package `acme` as pip would, and forgets any earlier import of it."""

    def forget():
        for name in ("acme", "acme.choice"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    def write(source=SWAP, function="sin"):
        for name, text in {
            "acme/__init__.py": source,
            "acme/choice.py": f"from torch import {function} as FUNCTION",
            "acme-1.dist-info/METADATA": "Name: acme\nVersion: 1",
            "acme-1.dist-info/entry_points.txt": "[torch_neuronsim]\nacme = acme",
        }.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        forget()

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    forget()


def test_an_installed_plugin_is_found_and_can_be_switched_off(install, monkeypatch):
    install()
    x = torch.randn(5)
    assert_same(tanh(x), x.sin())
    assert_same(tanh(x, disable=["acme"]), x.tanh())
    assert_same(tanh(x, disable=["swap"]), x.tanh())
    acme = importlib.import_module("acme")
    assert names(toolchain(acme, GraphPass("swap", acme.run)).graph_passes).count("swap") == 1
    monkeypatch.setenv("NEURONSIM_DISABLE", "other,acme")
    assert "swap" not in names(toolchain().graph_passes)
    assert "swap" in names(toolchain("acme").graph_passes)


def test_editing_any_file_of_a_plugin_invalidates_the_cache(install):
    x = torch.randn(7)
    for function, hits in (("sin", 0), ("sin", 1), ("cos", 0)):
        install(function=function)
        before = torch_neuronsim.stats()["cache_hits"]
        assert_same(tanh(x), getattr(torch, function)(x))
        assert torch_neuronsim.stats()["cache_hits"] - before == hits


def test_an_opt_in_plugin_waits_to_be_named(install, monkeypatch):
    install(SWAP + "NEURONSIM_OPT_IN = True")
    assert "swap" not in names(toolchain().graph_passes)
    assert "swap" in names(toolchain("acme").graph_passes)
    with pytest.raises(OptionError, match="Did you mean 'acme'"):
        toolchain("acne")
    monkeypatch.setenv("NEURONSIM_PLUGINS", "acme")
    assert "swap" in names(toolchain().graph_passes)


def test_a_broken_plugin_is_named_and_need_not_be_uninstalled(install):
    install("import a_module_that_is_missing")
    with pytest.raises(
        PluginError, match=r"(?s)'acme' cannot be loaded: ModuleNotFound.*__init__.py:1.*DISABLE=acme"
    ):
        toolchain()
    assert "mine" in names(toolchain(idle("mine", after="swap"), disable=["acme"]).graph_passes)


def test_a_block_applies_to_the_calls_inside_it(install):
    install(SWAP + "NEURONSIM_OPT_IN = True")
    model, x = on_device(lambda x: x.tanh()), torch.randn(5)
    before = torch_neuronsim.stats()["graphs_compiled"]
    for _ in range(2):
        assert_same(model(x), x.tanh())
        with use_plugins("acme"):
            assert_same(model(x), x.sin())
            with use_plugins(disable="swap"):
                assert_same(model(x), x.tanh())
    assert torch_neuronsim.stats()["graphs_compiled"] - before == 3


@pytest.mark.parametrize(("kind", "field"), [(GraphPass, "graph_passes"), (ProgramPass, "program_passes")])
def test_order_comes_from_after_and_before_alone(kind, field):
    passes = [
        idle("a", kind, after="d"),
        idle("b", kind),
        idle("c", kind, before=["b"]),
        idle("d", kind, after="b"),
    ]
    builtin = names(getattr(toolchain(), field))
    for order in itertools.permutations(passes):
        assert names(getattr(toolchain(*order), field)) == ["c", "b", "d", "a", *builtin]


def test_an_order_against_a_pass_that_is_off_stays_valid():
    plugins = vendor("acme", graph_passes=[idle("b", after="simplify")]), idle("a", after="b")
    order = names(toolchain(*plugins, disable=["b", "simplify"]).graph_passes)
    assert order.index("a") == order.index("decompose") + 1
    assert "a" in names(toolchain(*plugins, disable=["acme"]).graph_passes)


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        ([idle("a", after="b"), idle("b", after="a")], "cycle: '.' of plugin '.', before '.'"),
        ([idle("a", after="fuse", before="decompose")], "cycle.*'partition'"),
        ([idle("a", after="simplfy")], "'a'.*'simplfy'.*Did you mean 'simplify'.*decompose"),
        (
            [vendor(name, graph_passes=[idle("a")]) for name in "xy"],
            "'a' of plugin 'x' and 'a' of plugin 'y'",
        ),
        ([idle("fuse")], "Two passes have one name: 'fuse' .built in"),
        ([vendor("x", graph_pases=[])], "Did you mean 'neuronsim_graph_passes'"),
        ([vendor("x", graph_passes=[print])], "'x'.*must return a list of GraphPass"),
        ([vendor("x", decompositions={torch.tanh: print})], "is no operator"),
        ([SimpleNamespace(neuronsim_targets=list)], "put @torch_neuronsim.hookimpl above it"),
        ([vendor("x", targets=[torch_neuronsim.Target(**vars(torch_neuronsim.TARGETS[0]))])], "rename it"),
        (
            [
                vendor("y", decompositions={aten.tanh: print}),
                vendor("x", lowerings=[Lowering(aten.tanh.default, print)]),
            ],
            "'x' and 'y' both supply the op aten.tanh",
        ),
    ],
)
def test_a_mistake_in_a_plugin_is_explained(plugins, message):
    with pytest.raises(PluginError, match=message):
        toolchain(*plugins)


@pytest.mark.parametrize(
    ("name", "message"),
    [("fsue", "Did you mean 'fuse'"), ("allocate", "Nothing"), ("neuronsim_passes", "Nothing")],
)
def test_not_everything_can_be_disabled(name, message):
    with pytest.raises(OptionError, match=message):
        toolchain(disable=[name])


def test_a_vendors_decomposition_beats_the_built_in_lowering_unless_it_declines():
    plugin = vendor(
        "acme", decompositions={aten.tanh: lambda x: x.tanh() * 2 if x.dim() == 1 else NotImplemented}
    )
    row, matrix = torch.randn(5), torch.randn(2, 5)
    assert_same(tanh(row, plugins=[plugin]), row.tanh() * 2)
    assert_same(tanh(matrix, plugins=[plugin]), matrix.tanh())


@pytest.mark.parametrize("op", [aten.tanh.default, aten.hardswish.default])
def test_a_vendors_lowering_beats_the_built_in_one_unless_it_refuses(op):
    def kernel(out, x):
        nl.store(out, nl.relu(nl.load(x)))

    lowering = Lowering(op, kernel, refuse=lambda node: None if node.meta["val"].dim() == 2 else "no matrix")
    row, matrix = torch.randn(5), torch.randn(2, 5)
    assert_same(
        on_device(lambda *xs: [op(x) for x in xs], plugins=[lowering])(row, matrix), [op(row), matrix.relu()]
    )


def test_a_vendors_code_generator_is_asked_first():
    class Generator:
        @hookimpl
        def neuronsim_generate_kernel(self, group, context):
            call = importlib.import_module("neuronsim_codegen").neuronsim_generate_kernel(group, context)
            source = call.kernel.source.replace("nl.tanh", "nl.relu")
            return call._replace(kernel=type(call.kernel)(call.kernel.name, source))

    x = torch.randn(5)
    assert_same(tanh(x, plugins=[Generator()]), x.relu())


class Scaling:
    def __init__(self, state):
        self.state = state

    @hookimpl
    def neuronsim_graph_passes(self):
        return [GraphPass("scale", lambda module, context: self.state)]


def closing_over(state):
    return GraphPass("scale", lambda module, context: state)


@pytest.mark.parametrize("make", [Scaling, closing_over])
def test_the_fingerprint_covers_state_and_code(make):
    def states():
        plain = [
            1,
            1.0,
            True,
            "1",
            [1],
            {"a": {1}},
            {"a": {2}},
            torch.ones(2),
            torch.zeros(2),
            torch.nn.ReLU(),
        ]
        return [
            *plain,
            lambda x: x + 1,
            lambda x: x + 2,
            lambda x: x - 1,
            torch.sin,
            torch.cos,
            aten.sin.default,
        ]

    first, second = ([toolchain(make(state)).fingerprint for state in states()] for _ in range(2))
    assert first == second and None not in first and len(set(first)) == len(first)
    assert toolchain(make(threading.Lock())).fingerprint is None


def test_the_fingerprint_covers_a_variable_that_a_pass_reads(monkeypatch):
    before = toolchain(closing_over("ACME_SCALE")).fingerprint
    monkeypatch.setenv("ACME_SCALE", "2")
    assert toolchain(closing_over("ACME_SCALE")).fingerprint != before


def test_a_pass_that_keeps_notes_is_never_skipped_by_the_cache():
    def phases_seen():
        seen = []
        tanh(torch.randn(5), plugins=[GraphPass("note", lambda _, context: seen.append(context.phase))])
        return seen

    assert phases_seen() == phases_seen() == ["inference"]


def test_a_lowering_whose_state_changed_is_traced_again():
    factor = 2.0

    def kernel(out, x):
        nl.store(out, nl.multiply(nl.load(x), factor))

    x, lowering = torch.randn(2, 5), Lowering(aten.tanh.default, kernel)
    assert_same(tanh(x, plugins=[lowering]), x * 2)
    factor = 3.0
    assert_same(tanh(x, plugins=[lowering]), x * 3)

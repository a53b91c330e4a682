"""What a vendor's pass may do to a graph or a block, and what it is told when it goes wrong."""

import operator

import pytest
import torch
import torch.nn.functional as F

import torch_neuronsim
from support import assert_same, on_device
from torch_neuronsim import GraphPass, Pattern, PluginError, ProgramPass

aten = torch.ops.aten
SHIFT = torch.linspace(-1, 1, 6)


def replacing(op, build, **order):
    """A pass that puts `build(module, x)` in the place of each `op(x)`."""

    def run(module, context):
        for node in module.graph.find_nodes(op="call_function", target=op):
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(build(module, node.args[0]))
            module.graph.erase_node(node)

    return GraphPass("swap", run, **order)


def call(function, *args, **kwargs):
    return lambda module, x: module.graph.call_function(function, (x, *args), kwargs)


def buffer(module, x):
    module.register_buffer("shift", SHIFT)
    return module.graph.call_function(aten.add.Tensor, (x, module.graph.get_attr("shift")))


def submodule(module, x):
    module.add_submodule("slope", torch.nn.PReLU(init=0.5))
    return module.graph.call_module("slope", (x,))


def proxied(function):
    return lambda module, x: (
        function(torch.fx.Proxy(x, torch.fx.proxy.GraphAppendingTracer(module.graph))).node
    )


def in_place(x):
    doubled = x * 2
    doubled.relu_()
    return doubled


INSERTED = {
    "op": (call(aten.sigmoid.default), torch.sigmoid),
    "decomposed op": (call(aten.hardswish.default), F.hardswish),
    "composite op": (call(aten.softmax.int, 0), lambda x: x.softmax(0)),
    "packet": (call(aten.mul, 3), lambda x: x * 3),
    "function": (call(F.leaky_relu, negative_slope=0.3), lambda x: F.leaky_relu(x, 0.3)),
    "operator": (call(operator.neg), operator.neg),
    "tensor": (call(torch.add, SHIFT), lambda x: x + SHIFT),
    "closure": (call(lambda x: x * SHIFT + torch.tensor(2.0)), lambda x: x * SHIFT + 2),
    "buffer": (buffer, lambda x: x + SHIFT),
    "module": (submodule, lambda x: F.leaky_relu(x, 0.5)),
    **{
        name: (proxied(function), function)
        for name, function in {
            "methods": lambda x: x.t().reshape(-1).cos().view(x.size(1), x.shape[0]).t(),
            "tuples": lambda x: torch.cat(x.chunk(2, 1)[::-1], 1) - torch.max(x, 1, keepdim=True).values,
            "strides": lambda x: x.t().contiguous().t().to(x.dtype),
            "in place": in_place,
        }.items()
    },
}


@pytest.mark.parametrize("kind", INSERTED)
def test_a_pass_may_insert_anything_without_metadata(kind):
    build, meaning = INSERTED[kind]
    model = on_device(
        lambda x: (x + 1).tanh().view(-1) * 2, dynamic=True, plugins=[replacing(aten.tanh.default, build)]
    )
    for x in (torch.randn(4, 6), torch.randn(5, 6)):
        assert_same(model(x), meaning(x + 1).reshape(-1) * 2)


def test_a_pass_after_decompose_may_insert_ops_with_no_lowering():
    swap = replacing(aten.tanh.default, call(aten.hardswish.default), after="decompose")
    x = torch.randn(4, 6)
    assert_same(on_device(lambda x: x.tanh(), plugins=[swap])(x), F.hardswish(x))


def test_outputs_and_addressed_reads_keep_their_layout():
    def model(x):
        return x.tanh(), (x + 1).tanh().as_strided((3, 2), (2, 1)) * 1.5

    swap = replacing(aten.tanh.default, call(lambda x: x.t().contiguous().tanh().t()))
    x = torch.randn(4, 6)
    assert_same(on_device(model, plugins=[swap])(x), model(x), check_stride=True)


def test_an_output_never_becomes_an_alias_of_an_input():
    x = torch.randn(4)
    result = on_device(lambda x: x.relu(), plugins=[replacing(aten.relu.default, lambda _, x: x)])(x)
    assert torch.equal(result, x) and result.data_ptr() != x.data_ptr()


def test_a_pass_may_set_a_new_graph():
    def rebuild(module, context):
        module.graph = torch.fx.Transformer(module).transform().graph

    model, x = torch.nn.Linear(6, 3), torch.randn(4, 6)
    with torch.no_grad():
        assert_same(on_device(model, plugins=[GraphPass("rebuild", rebuild)])(x), model(x))


def test_a_constant_of_another_type_is_an_edit():
    def run(module, context):
        (node,) = module.graph.find_nodes(op="call_function", target=aten.add.Tensor)
        node.update_arg(1, 1.0)

    with pytest.raises(Exception, match=r"output 0 was torch.int64.*is now torch.float32"):
        on_device(lambda x: x + 1, plugins=[GraphPass("widen", run)])(torch.arange(4))


def test_a_pass_guards_on_sizes():
    def run(module, context):
        (node,) = module.graph.find_nodes(op="call_function", target=aten.tanh.default)
        if context.guard(node.meta["val"].shape[0] <= 8, "short rows take another path"):
            node.target = aten.sigmoid.default

    model = on_device(lambda x: x.tanh(), dynamic=True, plugins=[GraphPass("short", run)])
    for size, meaning in ((4, torch.sigmoid), (9, torch.tanh), (8, torch.sigmoid)):
        assert_same(model(x := torch.randn(size)), meaning(x))


def use_before_definition(module, context):
    first, second = (node for node in module.graph.nodes if node.op == "call_function")
    first.prepend(second)


def add_input(module, context):
    with module.graph.inserting_before():
        module.graph.placeholder("extra")


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (
            GraphPass("swap", lambda module, context: 1 / 0),
            "failed: ZeroDivisionError.*test_vendor_passes.py",
        ),
        (GraphPass("swap", use_before_definition), "broke the graph.*before it has been defined"),
        (GraphPass("swap", add_input), "inputs of the graph"),
        (GraphPass("swap", lambda m, _: torch.fx.Transformer(m).transform()), "returns a new module"),
        (replacing(aten.tanh.default, call(aten.view.default, [7])), "broke the graph.*view"),
        (replacing(aten.tanh.default, call(torch.sum)), r"output 0 was torch.float32\[4, 6\]"),
        (replacing(aten.tanh.default, call(torch.relu_)), "writes in place to an input"),
        (replacing(aten.tanh.default, call(torch.cos), after="partition"), "before='partition'"),
        (ProgramPass("swap", lambda block, context: block.missing), "failed: AttributeError"),
        (
            ProgramPass("swap", lambda block, _: block.instructions.reverse()),
            "broke the program.*read before",
        ),
        (ProgramPass("swap", lambda block, _: block.instructions.pop()), "no longer writes"),
        (ProgramPass("swap", lambda block, _: block.instructions[1:]), "returns a new list"),
    ],
)
def test_a_faulty_pass_is_named_and_can_be_switched_off(broken, message):
    x = torch.randn(4, 6)
    with pytest.raises(
        Exception, match=f"(?s)Pass 'swap' of plugin 'swap' .*{message}.*'disable': \\['swap'\\]"
    ):
        on_device(lambda x: x.tanh() + 1, plugins=[broken])(x)
    assert_same(on_device(lambda x: x.tanh() + 1, plugins=[broken], disable=["swap"])(x), x.tanh() + 1)


def test_a_pass_may_read_the_graph_after_the_last_built_in_one():
    places = []
    look = GraphPass("look", lambda _, context: places.extend(context.placements.values()), after="fuse")
    on_device(lambda x: x.tanh(), plugins=[look])(torch.randn(3))
    assert [where.place for where in places] == ["device"]


def activations(function):
    def run(block, context):
        for instruction in block.instructions:
            if instruction.name == "activation" and instruction.engine == "scalar":
                instruction.op = function

    return ProgramPass("activations", run)


def test_program_passes_with_unlike_state_share_no_kernels():
    x = torch.randn(4, 6)
    for name in ("sigmoid", "relu", "tanh"):
        assert_same(on_device(lambda x: x.tanh(), plugins=[activations(name)])(x), getattr(torch, name)(x))


@pytest.mark.parametrize("wrong", [replacing(aten.tanh.default, call(torch.sin)), activations("sigmoid")])
def test_the_checking_mode_names_the_first_pass_that_changes_results(wrong):
    def model(x, total):
        return total.add_(x.tanh()) * torch.rand_like(x)

    harmless = [
        GraphPass("a_first", replacing(aten.tanh.default, call(torch.tanh)).run),
        ProgramPass("z_last", lambda *_: None),
    ]
    x, total = torch.randn(4, 6), torch.zeros(4, 6)
    with torch_neuronsim.profile() as checked:
        on_device(model, plugins=harmless, check_passes=True)(x, total)
    assert_same(total, x.tanh())
    with torch_neuronsim.profile() as plain:
        on_device(model)(x, total)
    assert checked.summary()["kernels"] == plain.summary()["kernels"]
    with pytest.raises(PluginError, match=f"Pass '{wrong.name}' .* is the first to change the results"):
        on_device(model, plugins=[*harmless, wrong], check_passes=True)(x, total)


def test_dumps_show_each_diff_and_time(tmp_path):
    plugins = [replacing(aten.cos.default, call(torch.tanh)), activations("sigmoid")]
    on_device(lambda x: x.cos(), plugins=plugins, dump_dir=tmp_path)(torch.randn(3))
    for name, old, new in (("swap", "cos", "tanh"), ("activations", "tanh", "sigmoid")):
        (diff,) = tmp_path.rglob(f"01_{name}.diff")
        lines = diff.read_text().splitlines()
        assert any(line[0] == "-" and old in line for line in lines)
        assert any(line[0] == "+" and new in line for line in lines)
        assert f"ms  '{name}' of plugin" in (diff.parent / "pass_times.txt").read_text()


def marked(*args):
    """A replacement whose result shows where a pattern matched."""
    return torch.full_like(args[0], 7.0)


@pytest.mark.parametrize(
    ("model", "matches"),
    [
        (lambda x, y: x.tanh() * (y + 1), True),
        (lambda x, y: (y + 1) * x.tanh(), True),
        (lambda x, y: x.tanh() * (x + 1), True),
        (lambda x, y: x.tanh() * (y + 2), False),
        (lambda x, y: x.tanh() * torch.add(y, 1, alpha=2), False),
        (lambda x, y: (shared := x.tanh()) * (y + 1) + shared, False),
    ],
)
def test_a_pattern_matches_its_ops_and_constants(model, matches):
    x, y = torch.randn(2, 3, 5), torch.randn(2, 3, 5)
    pattern = Pattern("gate", lambda x, y: x.tanh() * (y + 1), marked)
    result = on_device(model, dynamic=True, plugins=[pattern])(x, y)
    assert_same(result, marked(x) if matches else model(x, y))


def test_a_pattern_takes_any_number_and_any_size():
    pattern = Pattern(
        "scaled",
        lambda x, scale: (x.view(x.shape[0], -1, 2).tanh() * scale).view(x.shape),
        lambda x, scale: x + scale,
        examples=[torch.empty(4, 4), 0.123],
        when=lambda x, scale: scale > 1,
    )

    def model(x):
        return [(x.view(x.shape[0], -1, 2).tanh() * scale).view(x.shape) for scale in (3.0, 0.5)]

    x = torch.randn(5, 12)
    assert_same(on_device(model, dynamic=True, plugins=[pattern])(x), [x + 3, x.tanh() * 0.5])


def test_a_pass_after_the_last_may_still_reorder_a_block():
    def load_in_reverse(block, context):
        assert [each.name for each in block.instructions[:2]] == ["dma_copy"] * 2
        block.instructions[:2] = block.instructions[1::-1]

    x, y = torch.randn(4, 6), torch.randn(4, 6)
    late = ProgramPass("late", load_in_reverse, after="schedule")
    with torch_neuronsim.profile() as profile:
        assert_same(on_device(lambda x, y: x - y, plugins=[late])(x, y), x - y)
    assert profile.summary()["device_time_s"] > 0

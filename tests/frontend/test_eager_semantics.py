import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch_neuronsim
from support import assert_same, check, check_gradients, on_device
from torch_neuronsim.errors import FallbackWarning

static_and_dynamic = pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def read_before_and_after(x, y):
    before = x.sum(0)
    x.mul_(y)
    return before, x.sum(0), y + 1


def keep_the_old_values(x, y):
    old = x.clone()
    x.add_(y)
    return old, old @ x


def chain(x, y):
    y.copy_(x * 2)
    x.add_(y).relu_()


def one_result_to_both(x, y):
    total = x + y
    x.copy_(total)
    y.copy_(total)


WRITES = [
    swap,
    read_before_and_after,
    keep_the_old_values,
    chain,
    one_result_to_both,
    lambda x, y: x.copy_(x.t().clone()),
    lambda x, y: x.copy_(x.t() + x),
    lambda x, y: x.copy_(x @ y),
    lambda x, y: x.addmm_(y, y),
    lambda x, y: x.sub_(x[0].clone()),
    lambda x, y: x.copy_(x.softmax(0)),
    lambda x, y: x[1:].copy_(x[:-1].clone()),
    lambda x, y: x[:, ::2].add_(y[:, 1::2]),
    lambda x, y: x.diagonal().zero_(),
    lambda x, y: x.copy_(y[0]),
    lambda x, y: torch.add(x, y, out=y),
]


@static_and_dynamic
@pytest.mark.parametrize("write", WRITES)
def test_writes_to_inputs(write, dynamic):
    check(write, torch.randn(260, 260), torch.randn(260, 260), dynamic=dynamic, rtol=1e-4, atol=1e-4)


def test_a_write_through_a_view_leaves_the_gaps_alone():
    base = torch.randn(10, 12)
    expected = base.clone()
    on_device(lambda x: x.exp_())(base[2:7, 1::3])
    expected[2:7, 1::3].exp_()
    assert_same(base, expected)


def test_a_write_is_seen_by_autograd():
    x, weight = torch.randn(4), torch.randn(4, requires_grad=True)
    product = (x * weight).sum()
    on_device(lambda x: x.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("average", torch.zeros(4))

    def forward(self, x):
        self.calls += 1
        self.average.lerp_(x.mean(0), 0.25)
        return self.linear(x - self.average) * self.calls


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_buffers_carry_state_and_weights_may_be_edited(mode):
    ours = Counter()
    theirs, compiled = copy.deepcopy(ours), on_device(ours)
    for x in torch.randn(3, 5, 4):
        with mode():
            assert_same((compiled(x), ours.state_dict()), (theirs(x), theirs.state_dict()))
        for model in (ours, theirs):
            model.linear.weight.data.mul_(2)


def sharing(tensors):
    addresses = [x.untyped_storage().data_ptr() for x in tensors]
    return [addresses.index(address) for address in addresses]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x, x[1], x.clone(), x * 1, x.float(), x.exp()),
        lambda x: (x.exp(), x.exp(), x.exp().t()),
        lambda x: (y := x.exp(), y, y.t(), y[1:], y.clone()[1:]),
        lambda x: (x.add_(1), x.clone(), x + 0),
        lambda x: (torch.zeros(3), torch.zeros(3), x.exp()[0].expand(2, 6)),
        lambda x: (x.t().exp(), x.t().contiguous(), x.t().sum(0, keepdim=True), x.t().softmax(0)),
        lambda x: (torch.cat([x]), x.t().to(torch.bfloat16), torch.ones_like(x.t()), x[:, ::2] + 1),
    ],
)
def test_outputs_have_eagers_aliases_and_strides(fn):
    ours = torch.randn(4, 6)
    theirs = ours.clone()
    got, want = (ours, *on_device(fn)(ours)), (theirs, *fn(theirs))
    assert_same(got, want, check_stride=True)
    assert sharing(got) == sharing(want)


def test_each_call_has_fresh_outputs():
    model = nn.Linear(3, 3).requires_grad_(False)
    compiled = on_device(lambda: (model.weight * 2, torch.tensor([1.0, 2.0]), torch.ones(2)))
    first = compiled()
    expected = copy.deepcopy(first)
    for x in first:
        x.zero_()
    assert_same(compiled(), expected)


@static_and_dynamic
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.t(),
        lambda x: x[3:, 1::2],
        lambda x: x[2].expand(5, -1),
        lambda x: x[0].unfold(0, 4, 2),
        lambda x: x[:0],
        lambda x: x[:, :0],
    ],
)
def test_inputs_of_any_layout(view, dynamic):
    def fn(x):
        return x.sin() + 1, x.sum(0), x.softmax(-1), x @ x.t(), x.cumsum(1), torch.cat([x, x])

    x = view(torch.randn(9, 14))
    assert_same(on_device(fn, dynamic=dynamic)(x), fn(x))


def test_one_graph_serves_views_at_any_offset():
    compiled = on_device(lambda x: x[1:] * 2)
    for row in torch.randn(3, 5):
        assert_same(compiled(row), row[1:] * 2)


def test_tensors_with_no_axes():
    check(
        lambda x, y: (x.sum(), x.softmax(0), x.cumsum(0), x.argmax(), x * y, x.mul_(3)),
        torch.tensor(2.0),
        torch.ones(3),
    )
    check_gradients(lambda x, y: (x * y).sum().exp(), torch.tensor(0.5), torch.ones(3))


def test_gradients_cross_a_graph_break():
    def fn(x):
        y = x.sin()
        scale = 2 if y.sum() > 0 else 3
        return y.exp() * scale

    check_gradients(fn, torch.randn(5, 7), fullgraph=False)


def test_an_index_out_of_range_raises_and_the_next_call_works():
    table, compiled = torch.randn(5, 3), on_device(lambda table, rows: table[rows] + 1)
    with pytest.raises(IndexError):
        compiled(table, torch.tensor([0, 5]))
    assert_same(compiled(table, torch.tensor([0, -5])), table[[0, 0]] + 1)


@pytest.mark.parametrize("train", [False, True])
def test_calls_from_several_threads(train):
    model = nn.Sequential(nn.Linear(40, 140), nn.GELU(), nn.LayerNorm(140))
    compiled, inputs = on_device(model, dynamic=True), [torch.randn(2 + n % 5, 40) for n in range(24)]

    def call(function, x):
        with torch.set_grad_enabled(train):
            out = function(x)
        return torch.autograd.grad(out.sin().sum(), model.parameters()) if train else out

    call(compiled, inputs[0])
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda x: call(compiled, x), inputs))
    assert_same(got, [call(model, x) for x in inputs], rtol=1e-4, atol=1e-4)


def conditional(x):
    return torch.cond(x.sum() > 0, lambda y: y.double().sin().float(), lambda y: y.cos(), (x * 2,)) + 1


def loop(x):
    start = torch.tensor(0), x.exp()
    return torch.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y.double().sin().float()), start)[1] + 1


@static_and_dynamic
@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (conditional, "cond runs on the host"),
        (loop, "while_loop runs on the host"),
        (lambda x: x.exp().double().cumsum(0).float() + 1, "no float64"),
        (lambda x: x.exp().double().sum().sqrt().float() + x, "no float64"),
        (lambda x: torch.fft.rfft(x.exp()).abs() + 1, "no complex"),
        (lambda x: torch.view_as_real(torch.view_as_complex(x.exp()).sqrt()) + 1, "no complex"),
        (lambda x: x.relu().unique().sum() + 1, "depends on values"),
        (lambda x: x.new_ones((x > 0).sum().item()).sum() + x, "depends on values"),
    ],
)
def test_what_the_chip_cannot_do_runs_on_the_host_with_its_reason(fn, reason, dynamic):
    compiled, x = on_device(fn, dynamic=dynamic, fallback="warn"), torch.rand(6, 2) - 0.2
    with torch_neuronsim.profile() as profile, pytest.warns(FallbackWarning) as warnings:
        assert_same((compiled(x), compiled(-x)), (fn(x), fn(-x)))
    assert any(reason in str(each.message) for each in warnings)
    assert profile.summary()["host_ops"] and profile.summary()["kernels"] >= 2


@pytest.mark.parametrize("fn", [conditional, lambda x: x.double().sin() * x])
def test_gradients_pass_through_the_host(fn):
    assert check_gradients(fn, torch.randn(6, 2), fallback="allow")["host_ops"]


def test_python_numbers_are_no_host_work():
    compiled = on_device(lambda x, a, n: (x * (a / 3 + 1) + n * x.shape[0] ** -0.5, n + 1), dynamic=True)
    for a, n in ((0.5, 2), (1.5, 7), (2.5, 3)):
        x = torch.randn(n + 2)
        assert_same(compiled(x, a, n), (x * (a / 3 + 1) + n * x.shape[0] ** -0.5, n + 1))


def test_arithmetic_on_sizes_in_a_backward_graph_is_no_host_work():
    check_gradients(lambda x: torch.nn.functional.group_norm(x, 2), torch.randn(3, 4, 5), dynamic=True)


def five_ops(x):
    return x.exp().neg().tanh().sin().abs()


@pytest.mark.parametrize(
    ("option", "met", "missed", "message"),
    [("max_subgraph_count", 3, 2, "has 3 subgraphs"), ("min_subgraph_size", 1, 2, "has 1 ops")],
)
def test_limits_on_subgraphs_are_checks(option, met, missed, message):
    options = {"ops_to_partition": {"aten::tanh"}, "fallback": "allow"}
    summary = check(
        five_ops, torch.randn(4), **options, **{option: met}, model_support_percentage_threshold=1
    )
    assert summary["host_ops"] == {"aten.tanh": 1}
    with pytest.raises(Exception, match=f"{message}; {option} is {missed}"):
        check(five_ops, torch.randn(4), **options, **{option: missed})


def test_the_least_supported_share():
    def fn(x):
        return x.exp().neg().abs().double()

    check(fn, torch.randn(4), fallback="allow", model_support_percentage_threshold=0.75)
    with pytest.raises(Exception, match="75% of ops are supported"):
        check(fn, torch.randn(4), fallback="allow", model_support_percentage_threshold=0.8)


@pytest.mark.parametrize(
    "name", ["linear", "softmax", "layer_norm", "silu", "matmul", "scaled_dot_product_attention"]
)
def test_ops_are_sent_to_the_host_by_the_names_that_users_write(name):
    def fn(x):
        F = torch.nn.functional
        x = F.silu(F.layer_norm(F.linear(x, x[0, 0]), (4,))).softmax(-1)
        return F.scaled_dot_product_attention(x, x, x) @ x

    assert check(fn, torch.randn(1, 2, 4, 4), ops_to_partition=[f"aten::{name}"], fallback="allow")[
        "host_ops"
    ]

"""A traced model gives what the model would, or refuses: its Python's reads and state, padding and splitting."""

import copy
import io
import logging
import types
from logging.handlers import BufferingHandler

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from serving_models import loaded, through_builder
from torch_neuronsim import tracing
from torch_neuronsim.aot.capture import capture
from torch_neuronsim.serving import NxDModel, parallel_model_trace
from torch_neuronsim.tracing import trace

ONES = torch.ones(4)


def reloaded(module):
    return torch.jit.load(io.BytesIO(module.save_to_buffer()))


class Custom(nn.Module):
    def __init__(self, step, buffers=(), **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            self.register_buffer(name, value) if name in buffers else setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.sum() > 0 else x - 1,
        lambda x: x * x.sum().item(),
        lambda x: x * x.sum().tolist(),
        lambda x: x * x.view(2, 2).sum(1, keepdim=True).tolist()[1][0],
        lambda x: x * float(x.sum().numpy()),
        lambda x: x[: x.sum().long() // 4 + 2] * 2,
        lambda x: x * (2 if torch.equal(x.sign(), ONES) else 3),
        lambda x: x * (2 if torch.allclose(x.sum(), ONES.sum()) else 3),
    ],
)
def test_a_value_that_python_read_is_checked_at_each_call(function):
    module, same_path = reloaded(trace(function, ONES)), torch.tensor([0.5, 1.5, 1, 1])
    assert_close(module(same_path), function(same_path))
    with pytest.raises(RuntimeError, match=r"read a value at .*test_trace_fidelity.py:\d+"):
        module(-ONES)


@pytest.mark.parametrize("function", [lambda x: x * len(x[x > 0]), lambda x: x * len(torch.where(x > 0)[0])])
def test_a_size_that_depends_on_values_is_checked(function, tmp_path):
    x = torch.tensor([1.0, -1, 2, -2])
    model = loaded(through_builder(function, {"a": (x, None)}, tmp_path))
    assert_close(model(-x), function(-x))
    with pytest.raises(RuntimeError, match=r"only where that is 2\. In this call it is 4"):
        model(ONES)


def test_a_refused_call_leaves_state_and_inputs_alone():
    model = Custom(lambda m, x: m.total.add_(x.mul_(2)) * (1 if x.sum() > 0 else 2), total=torch.zeros(4))
    module, x = trace(model, ONES), -ONES
    with pytest.raises(RuntimeError, match="read a value"):
        module(x)
    assert_close((x, module(ONES.clone())), (-ONES, 2 * ONES))


def test_a_weight_that_python_read_is_checked_after_it_is_replaced():
    model = Custom(lambda m, x: x * m.gain.item(), gain=nn.Parameter(torch.tensor(2.0)))
    module = trace(model, ONES, inline_weights_to_neff=False)
    assert_close(module(ONES), 2 * ONES)
    tracing.replace_weights(module, {"gain": torch.tensor(3.0)})
    with pytest.raises(RuntimeError, match="read a value"):
        module(ONES)


def test_a_branch_on_a_size_of_1_is_followed():
    def function(x):
        return x * (2 if x.shape[1] == 1 else 3) + (1 if x.size(0) > 1 else 0)

    module = reloaded(trace(function, torch.ones(2, 4), dynamic_shapes=([Dim("a"), Dim("b")],)))
    for x in map(torch.ones, [(3, 5), (3, 1), (1, 1), (1, 2)]):
        assert_close(module(x), function(x))


def test_an_autocast_block_around_the_trace_is_kept():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    with torch.autocast("cpu", torch.float16):
        module, want = trace(model, x), model(x)
    assert_close(module(x), want)


def write_through_numpy(x):
    y = x + 1
    y.numpy()[0] = 5
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.from_dlpack(x) * 2,
        lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)) * 2,
        lambda x: x * (x.data_ptr() > 0),
        write_through_numpy,
    ],
)
def test_a_tensor_s_memory_cannot_leave_the_trace(function):
    with pytest.raises(RuntimeError, match="a trace cannot follow"):
        trace(function, ONES)


def rebind(m, x):
    m.total = m.total + x
    return m.total * 1


def rebind_pair(m, x):
    m.pair = m.pair[1], m.pair[0] + x
    return m.pair[0] * 2 + m.pair[1]


def rebind_in_helper(m, x):
    m.cache.total = m.cache.total + x
    return m.cache.total * 1


def memoize(m, x):
    m.calls += 1
    if m.table is None:
        m.table = torch.arange(4.0).exp()
    m.last = x
    return x * m.table


def with_a_view():
    whole = torch.ones(2, 4)
    return Custom(lambda m, x: m.row.add_(x) + m.whole.sum(0), whole=whole, row=whole[1])


@pytest.mark.parametrize(
    "make",
    [
        lambda: Custom(rebind, total=torch.ones(4)),
        lambda: Custom(rebind_pair, pair=(torch.ones(4), torch.zeros(4))),
        lambda: Custom(rebind_in_helper, cache=types.SimpleNamespace(total=torch.ones(4))),
        lambda: Custom(memoize, calls=0, table=None),
        lambda: Custom(lambda m, x: m.norm(x.view(2, 2)) + m.norm.running_var, norm=nn.BatchNorm1d(2)),
        with_a_view,
    ],
)
def test_state_carries_over_as_in_eager(make):
    model = make()
    module = trace(model, ONES)
    for x in torch.randn(3, 4):
        assert_close(module(x), model(x))


def remember(m, x):
    before, m.last = m.last, x
    return x if before is None else x - before


def count(m, x):
    m.calls += 1
    return x * m.calls


def warm_up(m, x):
    m.calls += 1
    return x * 2 if m.calls > 10 else x


def grow(m, x):
    m.past = torch.cat([m.past, x])
    return m.past.sum()


def allocate(m, x):
    if m.cache is None:
        m.cache = torch.zeros(2, 4)
    m.cache[0] += x
    return m.cache * 1


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (Custom(remember, last=None), "last"),
        (Custom(count, calls=0), "calls"),
        (Custom(warm_up, calls=0), "calls"),
        (Custom(grow, past=torch.ones(1)), "past"),
        (Custom(allocate, cache=None), "cache"),
        (Custom(lambda m, x: m.seen.append(x) or sum(m.seen), seen=[]), "seen.0"),
    ],
)
def test_state_that_a_graph_cannot_hold_is_refused(model, name):
    before = repr(vars(model))
    with pytest.raises(RuntimeError, match=f"changes {name} as it runs"):
        capture(model, (ONES,))
    assert repr(vars(model)) == before


FEATURES = {}


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.layer.register_forward_hook(lambda module, args, output: FEATURES.update(hidden=output))

    def forward(self, x):
        self.layer(x)
        return FEATURES["hidden"] * 2


def test_a_hook_and_a_method_may_share_a_global():
    model, x = Hooked(), torch.randn(4)
    model(ONES)
    assert_close(trace(model, ONES)(x), model(x))


def test_a_model_that_takes_no_other_batch_is_traced_in_silence():
    logger, records = logging.getLogger("torch._subclasses.fake_tensor"), BufferingHandler(10)
    logger.addHandler(records)
    try:
        trace(nn.Linear(4, 4), ONES)
    finally:
        logger.removeHandler(records)
    assert not records.buffer


def test_a_function_s_own_state_is_refused():
    total = torch.zeros(4)

    def accumulate(x):
        nonlocal total
        total = total + x
        return total

    with pytest.raises(RuntimeError, match="changes total"):
        capture(accumulate, (ONES,))
    with pytest.raises(RuntimeError, match="none of its attributes"):
        capture(lambda x: total[:2].add_(x[:2]) * 1, (ONES,))
    assert total.tolist() == [0] * 4
    copies = trace(lambda x: total.half().add_(x) + torch.tensor([1.0, 2, 3, 4]).mul_(x), ONES)
    assert copies(ONES).tolist() == copies(ONES).tolist() == [2, 3, 4, 5]


def test_a_write_to_an_input_reaches_the_caller_once(tmp_path):
    def function(x):
        return x.add_(1) * 2

    built = loaded(through_builder(function, {"a": (ONES, None)}, tmp_path))
    traced = tracing.dynamic_batch(trace(function, ONES))
    ranks = parallel_model_trace(lambda: (function, {}), ONES, tp_degree=2)
    for module, x in (
        (built, torch.ones(4)),
        (traced, torch.ones(8)[::2]),
        (traced, torch.ones(5)),
        (ranks, ONES * 1),
    ):
        assert_close((module(x), x), (torch.full_like(x, 4), torch.full_like(x, 2)))
    with pytest.raises(RuntimeError, match="asynchronous"):
        built([x], forward_mode="async")
    with pytest.raises(RuntimeError, match="shares memory"):
        trace(lambda a, b: a.add_(1) + b, (x, x))(x, x)


def with_closure(take):
    first = nn.Linear(4, 4, bias=False)
    taken = take(first.weight)
    return Custom(lambda m, x: x @ taken, first=first)


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_closure(lambda weight: weight),
        lambda: with_closure(lambda weight: weight.data[1:3].T),
        lambda: Custom(
            lambda m, x: x @ m.turned, first=(first := nn.Linear(4, 4)), turned=first.weight.data.T
        ),
        lambda: nn.Sequential(torch.jit.script(nn.Linear(4, 4)), nn.Linear(4, 4)),
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    ],
)
def test_new_weights_reach_every_use(make, tmp_path):
    model, trained, x = make(), make(), torch.randn(2, 4)
    checkpoint = copy.deepcopy(trained.state_dict())
    built = loaded(
        through_builder(Custom(lambda m, x: m.inner(x), inner=model), {"a": (x, None)}, tmp_path),
        {f"inner.{name}": x for name, x in checkpoint.items()},
    )
    traced = trace(model, x, inline_weights_to_neff=False)
    tracing.replace_weights(traced, checkpoint)
    assert_close((built(x), traced(x)), (trained(x),) * 2)


def test_weights_under_another_prefix_are_refused(tmp_path):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    built = through_builder(lambda x: second(first(x)), {"a": (ONES, None)}, tmp_path)
    with pytest.raises(ValueError, match=r"calls first\.weight"):
        built.set_weights([first.state_dict()])


def test_a_built_model_s_state_starts_from_the_checkpoint_or_else_the_module(tmp_path):
    through_builder(Custom(rebind, ["total"], total=2 * ONES), {"a": (ONES, None)}, tmp_path).save(
        tmp_path / "m"
    )
    model = NxDModel.load(tmp_path / "m")
    for checkpoint, want in (({}, 3), ({"total": 5 * ONES}, 6), ({"total": torch.zeros(8)}, 1)):
        model.replace_weights([checkpoint])
        assert_close(model(ONES), want * ONES)
    with pytest.raises(ValueError, match=r"total has shape \[8\]"):
        model.replace_weights([{"total": torch.ones(8)}])


def test_state_keeps_its_first_values_in_spmd_mode():
    def factory():
        model = Custom(lambda m, x: m.total + x, total=nn.Parameter(2 * ONES, requires_grad=False))
        return model, {model.total: 0}

    options = {"spmd_mode": True, "checkpoint_loader_callable": dict, "inline_weights_to_neff": False}
    assert_close(parallel_model_trace(factory, ONES, **options)(ONES), 3 * ONES)


def test_an_attribute_cannot_pass_between_buckets_unseen(tmp_path):
    def step(m, x):
        if len(x) == 4:
            m.kept = x.sum()
        return x * m.kept

    with pytest.raises(RuntimeError, match="sets the attribute kept"):
        through_builder(
            Custom(step, kept=torch.tensor(0.0)), {"a": (ONES, None), "b": (ONES[:2], None)}, tmp_path
        )


@pytest.mark.parametrize(
    ("function", "batch"),
    [
        (lambda x: x - x.mean(0), 2),
        (lambda x: x.view(1, 4).softmax(0) if len(x) == 1 else x.softmax(0), 1),
        (lambda x: x / len(x), 2),
        (lambda x: x.view(2, 4).cumsum(0), 2),
        (lambda x: x + 1 if x.sum() < 9 else x, 2),
        (Custom(lambda m, x: x + m.calls.add_(1), calls=torch.zeros(1)), 2),
    ],
)
def test_a_model_that_mixes_rows_is_not_split_or_padded(function, batch):
    x = torch.zeros(batch, 4)
    module = reloaded(trace(function, x))
    parallel = tracing.DataParallel(module, [0, 1], set_dynamic_batching=False)
    tracing.dynamic_batch(module)(x)
    for call, rows in ((module, 3), (module, 3), (parallel, 2 * batch)):
        with pytest.raises(RuntimeError, match="cannot be split or padded"):
            call(torch.zeros(rows, 4))


def test_data_parallel_checks_the_dimension_that_it_splits():
    parallel = tracing.DataParallel(trace(lambda x: x.softmax(1), torch.ones(3, 1)), [0, 1], 1, False)
    with pytest.raises(RuntimeError, match="along dimension 1"):
        parallel(torch.randn(3, 2))


def test_rows_that_are_apart_are_split_and_the_check_draws_no_random_numbers():
    def function(x):
        assert not x.isnan().any()
        return x.view(-1, 2).softmax(1), torch.rand_like(x)

    module, x = tracing.dynamic_batch(trace(function, torch.ones(2, 4))), torch.randn(3, 4)
    first, second = ((torch.manual_seed(0), module(x))[1] for _ in range(2))
    assert_close(first, second)
    assert_close(first[0], function(x)[0])


def pad_right(inputs: list[torch.Tensor]):
    return [nn.functional.pad(x, [0, 8 - x.size(1)]) for x in inputs], torch.tensor(0)


def pad_left(inputs: list[torch.Tensor]):
    return [nn.functional.pad(x, [8 - x.size(1), 0]) for x in inputs], torch.tensor(0)


def bucketed(function, kernel):
    config, x = tracing.BucketModelConfig(lambda: kernel), torch.ones(2, 8)
    return reloaded(tracing.bucket_model_trace(lambda: (function, {}), [(x, x)], config))


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (lambda x, mask: x.softmax(1), pad_right),
        (lambda x, mask: x[:, -1] * 1, pad_right),
        (lambda x, mask: x.sum(1) / x.shape[1], pad_left),
    ],
)
def test_a_bucket_kernel_s_padding_may_not_change_results(function, kernel):
    module, x = bucketed(function, kernel), torch.randn(2, 8)
    assert_close(module(x, x), function(x, x))
    with pytest.raises(RuntimeError, match=r"padding of \[2, 5\] to \[2, 8\].* changes output 0"):
        module(torch.zeros(2, 5), torch.ones(2, 5))


@pytest.mark.parametrize(("kernel", "real"), [(pad_right, slice(5)), (pad_left, slice(3, None))])
def test_padding_that_is_masked_passes(kernel, real):
    def function(x, mask):
        return (x + (mask - 1) * 1e9).softmax(1)

    x, mask = torch.randn(2, 5), torch.ones(2, 5)
    assert_close(bucketed(function, kernel)(x, mask)[:, real], function(x, mask))

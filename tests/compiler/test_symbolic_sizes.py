"""No lowering or decomposition pins a size, forward or backward."""

import pytest
import torch
import torch.nn.functional as F

from support import assert_same, on_device
from torch_neuronsim.runtime import events

CASES = {
    "statistics": lambda x: x.var(1) + x.mean(1) + x.logsumexp(1) + x.norm(dim=1) + x.amax(1) + x.std(),
    "norms": lambda x: F.layer_norm(x, x.shape[1:]) + F.rms_norm(x, x.shape[-1:]) + F.group_norm(x, 1),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "scans": lambda x: x.cumsum(1) + x.log_softmax(0) + x.cummax(2).values,
    "products": lambda x: (x @ x.mT).tril() @ x + torch.einsum("abc,abd->ac", x, x)[:, None],
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "movement": lambda x: torch.cat([x.flip(1), x.roll(1, 1), F.pad(x[:, 1:], (0, 0, 2, 0))], 1).repeat(
        2, 1, 1
    ),
    "indexing": lambda x: x.gather(2, x.argmax(2, keepdim=True)) + x[:, torch.arange(x.shape[1]) // 2],
    "sorting": lambda x: x.sort(1).values + x.topk(2, 2).values.sum(2, keepdim=True),
    "losses": lambda x: F.cross_entropy(x, x.argmin(1)) + F.mse_loss(x, x.sin()) + F.smooth_l1_loss(x, -x),
    "convolution": lambda x: F.conv2d(x[:, None], torch.ones(2, 1, 3, 3), padding=1),
    "pooling": lambda x: F.max_pool2d(x, 2) + F.avg_pool2d(x, 2) + F.adaptive_avg_pool2d(x, 1),
    "resampling": lambda x: (
        F.interpolate(x, scale_factor=2) + F.interpolate(x, scale_factor=2, mode="linear")
    ),
}


def graphs_and_results(compiled, inputs):
    results = []
    with events.recording() as log:
        for x in inputs:
            out = compiled(x)
            results.append((out, torch.autograd.grad(out.sin().sum(), x)))
    return {event.plan for event in log if isinstance(event, events.PlanRun)}, results


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_a_second_shape_needs_no_graph_that_pytorch_does_not(name):
    function, traced = CASES[name], []
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(3, 6, 8), (5, 14, 10)]]

    def plain(module, examples):
        compiled = torch._dynamo.lookup_backend("aot_eager")(module, examples)
        traced.append(module)
        return compiled

    _, want = graphs_and_results(torch.compile(function, backend=plain, dynamic=True), inputs)
    torch.compiler.reset()
    plans, got = graphs_and_results(on_device(function, dynamic=True), inputs)
    assert_same(got, want, rtol=1e-3, atol=1e-3)
    assert [each for plan in plans for each in plan.guards if "==" in each.guard] == []
    assert not any(plan.guards for plan in plans if plan.phase == "backward")
    assert len(plans) <= 2 * len(traced)

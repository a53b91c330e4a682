import copy

import torch

import torch_neuronsim


def on_device(fn, *, dynamic=None, fullgraph=True, **options):
    """Compile so that any host op is an error."""
    options = {"fallback": "error"} | options
    return torch.compile(fn, backend="neuronsim", fullgraph=fullgraph, dynamic=dynamic, options=options)


def assert_same(got, want, **tolerances):
    torch.testing.assert_close(got, want, equal_nan=True, **tolerances)


def check(fn, *args, rtol=None, atol=None, dynamic=None, **options):
    """Run wholly on the device, compare results and arguments with eager's, and return the summary."""
    torch.compiler.reset()
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    with torch_neuronsim.profile() as profile:
        got = on_device(fn, dynamic=dynamic, **options)(*ours)
    assert_same((got, ours), (fn(*theirs), theirs), rtol=rtol, atol=atol)
    return profile.summary()


def check_gradients(fn, *args, rtol=1e-4, atol=1e-4, dynamic=None, **options):
    """The same for the result and the gradients of all floating-point tensors among the arguments."""
    torch.compiler.reset()

    def run(function):
        given = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in args]
        leaves = [x.requires_grad_() for x in given if isinstance(x, torch.Tensor) and x.is_floating_point()]
        out = function(*given)
        weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
        return out, torch.autograd.grad(out, leaves, weights)

    with torch_neuronsim.profile() as profile:
        got = run(on_device(fn, dynamic=dynamic, **options))
    assert_same(got, run(fn), rtol=rtol, atol=atol)
    return profile.summary()

"""Runs PyTorch's own operator samples through the backend, and compares with eager.

    python tests/op_sweep.py float32 results.jsonl

The file gets a line for each operator. A second run skips those that it holds, so a sweep can be resumed.
"""

import argparse
import copy
import json
import random
import re
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch.testing._internal import common_methods_invocations as catalogue
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_neuronsim

OPS = {op.full_name: op for op in catalogue.op_db}

# (rtol, atol). Sums differ from eager's in their order. Eager's 16-bit kernels also round between steps.
_TOLERANCES = {torch.float32: (1e-4, 1e-4), torch.bfloat16: (2**-6, 2**-6), torch.float16: (2**-9, 2**-9)}


def names(dtype):
    return [name for name, op in OPS.items() if op.supports_dtype(dtype, "cpu")]


def samples(name, dtype, seed, count):
    """The first, the last and a seeded choice of the others, each with its position."""
    torch.manual_seed(seed)
    every = list(enumerate(OPS[name].sample_inputs("cpu", dtype)))
    if len(every) <= count:
        return every
    return [every[0], *random.Random(f"{name}{seed}").sample(every[1:-1], count - 2), every[-1]]


class _NoticeRandom(TorchDispatchMode):
    """Finds out whether eager draws from its generator, whose stream the chip does not share."""

    drew = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs or {})
        before = torch.get_rng_state()
        result = func(*args, **kwargs or {})
        self.drew |= not torch.equal(before, torch.get_rng_state())
        return result


def _arguments(sample):
    """A copy with the same strides, offsets and aliases."""
    given = tree_map_only(torch.Tensor, torch.Tensor.detach, ((sample.input, *sample.args), sample.kwargs))
    sparse = {
        id(x): x.clone() for x in tree_leaves(given) if torch.is_tensor(x) and x.layout != torch.strided
    }
    return copy.deepcopy(given, sparse)


def _rotated(x):
    """The same values, with the second axis innermost in memory as in channels-last, or else the first."""
    if not isinstance(x, torch.Tensor) or x.dim() < 2 or x.layout != torch.strided:
        return x
    axis = int(x.dim() > 2)
    return x.movedim(axis, -1).contiguous().movedim(-1, axis)


def _strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def _compare(got, want, values):
    for ours, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or theirs != theirs, f"{ours} is not {theirs}"
            continue
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"{ours.dtype}{list(ours.shape)}"
        if values:
            rtol, atol = _TOLERANCES.get(theirs.dtype.to_real(), (None, None))
            torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)
        if theirs.layout is torch.strided:
            assert _strides(ours) == _strides(theirs), f"strides {ours.stride()} are not {theirs.stride()}"


def _run(op, sample, backend, **settings):
    """Why the sample did not run wholly on the device, if it did not. A wrong result raises."""
    function, (args, kwargs), (our_args, our_kwargs) = op.op, _arguments(sample), _arguments(sample)
    with _NoticeRandom() as notice:
        function(*_arguments(sample)[0], **kwargs)
    want = function(*args, **kwargs)
    torch.compiler.reset()
    counters.clear()
    with torch_neuronsim.profile() as profile:
        compiled = torch.compile(lambda: function(*our_args, **our_kwargs), backend=backend, **settings)
        got = compiled()
    _compare((got, our_args), (want, args), not (notice.drew or op.has_nondeterministic_output))
    whole = counters["stats"]["unique_graphs"] and not (counters["graph_break"] or counters["unimplemented"])
    return [*profile.summary()["host_ops"], *([] if whole else ["not captured by Dynamo"])]


def _attempt(op, sample, backend, **settings):
    try:
        return _run(op, sample, backend, **settings), None
    except Exception as error:
        return [], f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def sweep(name, dtype, seed=0, count=4, dynamic=False, rotate=False, target="trn2"):
    """An operator's record. A sample is `wrong` only if stock AOTAutograd gets it right, else `excused`."""
    record = {"op": name, "samples": 0, "wrong": {}, "excused": {}, "host": []}
    options = {"fallback": "allow", "target": target}
    # Dynamo cannot trace the wrapper that seeds the random ops.
    unwrapped = mock.patch.object(catalogue, "wrapper_set_seed", lambda op, *args, **kw: op(*args, **kw))
    with warnings.catch_warnings(action="ignore"), unwrapped:
        for position, sample in samples(name, dtype, seed, count):
            sample = sample.transform(_rotated) if rotate else sample
            host, error = _attempt(OPS[name], sample, "neuronsim", dynamic=dynamic, options=options)
            record["samples"] += 1
            record["host"] = sorted({*record["host"], *host})
            if error:
                stock_error = _attempt(OPS[name], sample, "aot_eager", dynamic=dynamic)[1]
                record["excused" if stock_error else "wrong"][position] = error
    return record


def verdict(record):
    if record["wrong"] or record["excused"]:
        return "wrong" if record["wrong"] else "excused"
    return "host" if record["host"] or not record["samples"] else "device"


def _main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dtype")
    parser.add_argument("results", type=Path)
    parser.add_argument("--only", default="", help="a regular expression for the operators' names")
    parser.add_argument("--again", nargs="*", default=[], choices=["wrong", "excused", "host", "device"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--samples", type=int, default=4, help="of each operator; at least 2")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--rotate", action="store_true", help="give the inputs other strides")
    parser.add_argument("--target", default="trn2")
    given = parser.parse_args()
    dtype = getattr(torch, given.dtype)
    settings = given.seed, given.samples, given.dynamic, given.rotate, given.target
    with given.results.open("a+") as file:
        file.seek(0)
        records = {record["op"]: record for record in map(json.loads, file)}
        for name in filter(re.compile(given.only).search, names(dtype)):
            if name not in records or verdict(records[name]) in given.again:
                records[name] = sweep(name, dtype, *settings)
                print(json.dumps(records[name]), file=file, flush=True)
    for name, record in records.items():
        for position, error in record["wrong"].items():
            print(f"{name}, sample {position}: {error}")
    print(f"{len(records)} operators:", dict(Counter(map(verdict, records.values()))))


if __name__ == "__main__":
    _main()

"""Generated attention and MLP against the kernels of AWS's library, in predicted time on one logical core of trn2.

Usage: python benchmarks/nki_library.py LIBRARY [NAME ...], where LIBRARY is a copy of aws-neuron/nki-library.
"""

import argparse
import contextlib
import functools
import importlib
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import torch_neuronsim
import torch_neuronsim.compat
import torch_neuronsim.nki.language as nl
from torch_neuronsim import nki

OPTIONS = {"target": "trn2", "logical_nc_config": 2}
WIDTH = 128


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def generated(model, *tensors):
    return torch_neuronsim.estimate(model, tensors, options=OPTIONS)


def imported(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"nkilib_src.nkilib.core.{module}"), name)


def library(kernel, *tensors, **keywords):
    with torch_neuronsim.profile() as profile, contextlib.redirect_stdout(None):
        nki.jit(kernel, **OPTIONS)[2](*tensors, **keywords)
    return profile


def prefill(heads, key_heads, length):
    q, k, v = (meta(1, count, length, WIDTH) for count in (heads, key_heads, key_heads))
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    kernel = imported("attention.attention_cte.attention_cte")
    return generated(lambda *qkv: attend(*qkv), q, k, v), library(
        kernel, q[0], k[0], v[0], scale=WIDTH**-0.5, tp_k=True
    )


def decode(batch, heads, length):
    """One new token in each sequence, on one key head."""
    sizes = {"bs": batch, "q_head": heads, "s_active": 1, "d_head": WIDTH}
    config = imported("attention.attention_tkg_utils.AttnTKGConfig")(
        **sizes, curr_sprior=length, full_sprior=length, tp_k_prior=True, qk_in_sb=True
    )

    def kernel(q, k, *others):
        allocator = imported("utils.allocator.SbufManager")(0, nl.tile_size.total_available_sbuf_size - 16384)
        allocator.open_scope()
        out = nl.ndarray((batch, heads, WIDTH, 1), q.dtype, nl.shared_hbm)
        imported("attention.attention_tkg.attention_tkg")(
            nl.load(q), nl.load(k), *others, out, config, allocator
        )
        return out

    new = meta(WIDTH, batch * heads), meta(WIDTH, batch), meta(batch, 1, 1, WIDTH)
    cache = [meta(batch, 1, length, WIDTH) for _ in "kv"]
    attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    return (
        generated(
            lambda *x: attend(*x), meta(batch, heads, 1, WIDTH), *cache, meta(batch, 1, 1, length).bool()
        ),
        library(kernel, *new, *cache, meta(length, batch, heads, 1).byte()),
    )


class Mlp(torch.nn.Module):
    def __init__(self, hidden, inner):
        super().__init__()
        self.gate, self.up, self.down = (
            torch.nn.Linear(*sizes, bias=False, device="meta", dtype=torch.bfloat16)
            for sizes in ((hidden, inner), (hidden, inner), (inner, hidden))
        )

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def mlp(tokens, hidden, inner):
    x, weights = meta(1, tokens, hidden), (meta(hidden, inner), meta(hidden, inner), meta(inner, hidden))
    return generated(Mlp(hidden, inner), x), library(imported("mlp.mlp.mlp"), x, *weights)


CASES = {
    "prefill, 8 heads on 2, 2048 tokens": functools.partial(prefill, 8, 2, 2048),
    "prefill, 4 heads on 1, 8192 tokens": functools.partial(prefill, 4, 1, 8192),
    "decode, batch 4, 8 heads on 1, 8192 keys": functools.partial(decode, 4, 8, 8192),
    "decode, batch 16, 4 heads on 1, 2048 keys": functools.partial(decode, 16, 4, 2048),
    "MLP, 4096 x 1792, 2048 tokens": functools.partial(mlp, 2048, 4096, 1792),
    "MLP, 8192 x 896, 4 tokens": functools.partial(mlp, 4, 8192, 896),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    parser.add_argument("only", nargs="*", help="run the cases whose name contains one of these")
    arguments = parser.parse_args()
    sys.path.insert(0, str(arguments.library / "src"))
    torch_neuronsim.compat.install()
    for name, case in CASES.items():
        if any(part in name for part in arguments.only or [""]):
            ours, theirs = (each.summary()["device_time_s"] * 1e6 for each in case())
            print(
                f"{name}: {ours:,.0f} us generated / {theirs:,.0f} us library = {ours / theirs:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()

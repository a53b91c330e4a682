"""Repeated keys and causal masks are found however a model writes them, and only where they are."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers

import torch_neuronsim
from support import assert_same, check

LENGTH = 260


def positions():
    steps = torch.arange(LENGTH)
    return steps[:, None], steps[None]


def packed(starts):
    """The mask of several sequences in one row, which transformers finds from their positions."""
    i, j = positions()
    sequence = (torch.diff(starts, prepend=starts[:1] - 1) != 1).cumsum(0)
    return (j <= i) & (sequence[i] == sequence[j])


# Each mask, from row i, column j and a row of padding, with whether it hides every later key.
MASKS = {
    "tril": (lambda i, j, kept: torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(), True),
    "triu of -inf": (lambda i, j, kept: torch.full((LENGTH, LENGTH), -math.inf).triu(1), True),
    "padded": (lambda i, j, kept: ~(j > i) & kept, True),
    "window": (lambda i, j, kept: (j <= i) & (j > i - 100), True),
    "strictly earlier": (lambda i, j, kept: j < i, True),
    "one sequence": (lambda i, j, kept: packed(j[0]), True),
    "two sequences": (lambda i, j, kept: packed(torch.cat([j[0, :60], j[0, :200]])), True),
    "one ahead": (lambda i, j, kept: j <= i + 1, False),
    "transposed": (lambda i, j, kept: (j <= i).T, False),
    "or padding": (lambda i, j, kept: (j <= i) | kept, False),
    "prefix": (lambda i, j, kept: (j <= i) | (j < 200), False),
    "finite": (lambda i, j, kept: torch.full((LENGTH, LENGTH), -3.0).triu(1), False),
    "wrapping": (lambda i, j, kept: j.to(torch.int8) <= i.to(torch.int8), False),
    "shifted": (lambda i, j, kept: torch.ones(LENGTH + 9, LENGTH).tril()[9:].bool(), False),
}


@pytest.mark.parametrize("name", MASKS)
def test_later_keys_are_skipped_only_if_the_mask_hides_them(name):
    mask, is_causal = MASKS[name]
    q, k, v = torch.randn(3, 1, 1, LENGTH, 8)
    summary = check(
        lambda q, k, v, kept: F.scaled_dot_product_attention(q, k, v, mask(*positions(), kept)),
        *(q, k, v, torch.rand(LENGTH) < 0.7),
    )
    assert (summary["matmul_flops"] < 4 * LENGTH**2 * 8) == is_causal


@pytest.mark.parametrize(("key_heads", "tiled"), [(2, False), (1, False), (2, True)])
def test_keys_that_are_repeated_for_grouped_heads_are_read_once(key_heads, tiled):
    def repeat(x):
        if tiled:
            return x.repeat(1, 6 // key_heads, 1, 1)
        return x[:, :, None].expand(-1, -1, 6 // key_heads, -1, -1).flatten(1, 2)

    q, (k, v) = torch.randn(2, 6, 1, 16), torch.randn(2, 2, key_heads, 300, 16)
    summary = check(lambda q, k, v: F.scaled_dot_product_attention(q, repeat(k), repeat(v)), q, k, v)
    assert (summary["hbm_read_bytes"] == q.nbytes + k.nbytes + v.nbytes) != tiled


@pytest.mark.parametrize("on_host", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_padded_llama_of_any_length_skips_later_keys(on_host):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaModel(
        transformers.LlamaConfig(num_hidden_layers=1, vocab_size=9, **sizes)
    ).eval()
    ids, kept = torch.randint(9, (2, 600)), torch.arange(600) >= torch.tensor([[0], [150]])
    hosted = ["aten::_scaled_dot_product_flash_attention_for_cpu"] * on_host
    compiled = torch.compile(
        model, backend="neuronsim", dynamic=True, options={"ops_to_partition": hosted, "fallback": "allow"}
    )
    with torch.no_grad(), torch_neuronsim.profile() as profile:
        assert_same(compiled(ids, kept).last_hidden_state, model(ids, kept).last_hidden_state)
    assert bool(profile.summary()["host_ops"]) == on_host
    assert profile.summary()["matmul_flops"] < 2 * 4 * 600**2 * 32

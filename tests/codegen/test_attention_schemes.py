"""Attention's schemes for a few queries, and for several steps of keys, against eager."""

import pytest
import torch
import torch.nn.functional as F

from support import check

CASES = {
    "decode": ((2, 1, 2176), None, False),
    "decode with a mask for all heads": ((4, 1, 1024), (1, 1, 1, 1024), False),
    "draft tokens, each with its mask": ((4, 3, 2304), (1, 4, 3, 2304), False),
    "two steps of keys": ((2, 200, 1300), (1, 1, 200, 1300), False),
    "causal": ((2, 1100, 1100), None, True),
}


@pytest.mark.parametrize("target", ["trn1", "trn2"])
@pytest.mark.parametrize("name", CASES)
def test_attention_matches_eager(name, target):
    (heads, length, keys), mask_shape, is_causal = CASES[name]
    torch.manual_seed(0)
    q, (k, v), mask = 3 * torch.randn(1, heads, length, 16), torch.randn(2, 1, 2, keys, 16), None
    if mask_shape:
        mask = torch.rand(mask_shape) < 0.5
        mask[..., 1:2, :] = False

    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=True)

    check(attend, q, k, v, mask, target=target)

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from support import check

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

SLOPES, DOCUMENTS, TABLE = torch.rand(4) / 10, torch.arange(300) // 70, torch.randn(600)


def alibi(score, b, h, i, j):
    return score - SLOPES[h] * (i - j)


def capped(score, b, h, i, j):
    return 5 * torch.tanh(score / 5)


def relative(score, b, h, i, j):
    return score + TABLE[i - j + 300] * b


def causal(b, h, i, j):
    return j <= i


def same_document(b, h, i, j):
    return (DOCUMENTS[i] == DOCUMENTS[j]) & (i > 3)


def window_by_head(b, h, i, j):
    return (i - j).abs() <= 20 * h


def operands(length, key_length=None, key_heads=4, dtype=torch.float32):
    shapes = [(2, 4, length, 16), *((2, key_heads, key_length or length, width) for width in (16, 24))]
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("score_mod", "mask_mod", "sizes", "block_size"),
    [
        (None, None, (130,), None),
        (relative, None, (40, 300, 2), None),
        (alibi, same_document, (300,), 128),
        (capped, causal, (256, 256, 1), 128),
        (None, window_by_head, (100, 150), 32),
    ],
)
def test_flex_attention(score_mod, mask_mod, sizes, block_size):
    q, k, v = operands(*sizes)
    heads = 4 if mask_mod is window_by_head else None
    blocks = mask_mod and create_block_mask(mask_mod, None, heads, q.shape[2], k.shape[2], "cpu", block_size)

    def attend(q, k, v):
        out, aux = flex_attention(
            q, k, v, score_mod, blocks, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        return out, aux.lse

    check(attend, q, k, v, rtol=1e-4, atol=1e-4, check_kernels=True)


def test_masked_blocks_are_skipped_and_scores_stay_on_chip():
    q = torch.randn(1, 2, 1024, 16, dtype=torch.bfloat16)
    blocks = create_block_mask(causal, None, None, 1024, 1024, "cpu")
    summary = check(lambda q: flex_attention(q, q, q, capped, blocks), q, rtol=2e-2, atol=2e-2)
    assert summary["matmul_flops"] == 2 * 36 * 4 * 128 * 128 * 16
    assert summary["peak_hbm_bytes"] < 1024 * 1024


def test_a_function_that_is_not_pointwise_in_the_score_stays_on_the_core():
    def looked_up(score, b, h, i, j):
        return score + TABLE[(score > 0).int()]

    check(lambda *x: flex_attention(*x, looked_up), *operands(20), rtol=1e-4, atol=1e-4)


def test_flex_attention_at_symbolic_sizes():
    check(lambda *x: flex_attention(*x, alibi), *operands(50, 70), rtol=1e-4, atol=1e-4, dynamic=True)

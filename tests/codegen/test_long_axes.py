"""Very many rows, which share their blocks, and very long ones, which are spread over the lanes."""

import pytest
import torch

import torch_neuronsim
from support import assert_same, check, on_device
from torch_neuronsim.runtime import events

PRIME = 70_001


def masked_rows(x):
    hidden = torch.arange(x.shape[0])[:, None] % 7 < torch.arange(x.shape[1])
    return x.masked_fill(hidden, -9.0).softmax(1)


def test_rows_that_use_their_positions_share_blocks():
    with events.recording() as log:
        torch.compile(masked_rows, backend="neuronsim")(torch.randn(PRIME, 5))
    launches = [x for event in log if isinstance(event, events.ProgramRun) for x in event.program.launches]
    blocks = {block for launch in launches for block in launch.body.blocks}
    assert 0 < sum(len(block.instructions) for block in blocks) < 2000
    check(masked_rows, torch.randn(9001, 5))


def folds(x):
    return x.sum(), x.mean(-1), x.amax(), x.amin(-1), (x > 9).any(), x.argmax(), x.argmin(-1)


@pytest.mark.parametrize("x", [torch.zeros(17_011), torch.zeros(17_011, 3).t()], ids=["prime", "permuted"])
def test_a_length_with_no_divisors(x):
    x = x.clone().random_(-5, 5)
    x[..., -2], x[..., -3] = 10, -5
    check(folds, x)


@pytest.mark.parametrize(("fold", "shape"), [(torch.sum, (PRIME, 3)), (torch.argmax, (210_019,))])
def test_such_a_length_takes_little_longer_than_a_round_one(fold, shape):
    def seconds(*shape):
        x = torch.empty(shape, device="meta")
        return torch_neuronsim.estimate(lambda x: fold(x.t()), (x,)).summary()["device_time_s"]

    assert seconds(*shape) < 2 * seconds(128 * 1640)


def test_a_tall_product():
    check(torch.mm, torch.randn(1300, 700), torch.randn(700, 1100), rtol=1e-4, atol=1e-3, target="trn1")


@pytest.mark.parametrize(
    ("target", "columns"), [("trn1", 3900), pytest.param("trn2", 7900, marks=pytest.mark.long)]
)
def test_a_band_stays_in_sbuf_while_the_parts_of_a_stripe_pass_by(target, columns, tmp_path):
    x, w, bias = (torch.randint(-2, 3, shape).half() for shape in [(500, 8200), (8200, columns), (columns,)])
    compiled = on_device(
        lambda x, w, bias: torch.addmm(bias, x, w).relu(), target=target, dump_dir=str(tmp_path)
    )
    assert_same(
        compiled(x, w, bias), torch.addmm(bias.float(), x.float(), w.float()).relu().half(), rtol=0, atol=0
    )
    (listing,) = (path.read_text() for path in tmp_path.rglob("program_*"))
    assert listing.count("call addmm_relu_kernel.1(") >= 2

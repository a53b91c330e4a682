"""What each program pass does to a small block. `pytest --snapshot-update` writes the listings again."""

import pytest
import torch

import torch_neuronsim.nki.language as nl
from kernel_support import stored
from listings import changes
from neuronsim_codegen import neuronsim_program_passes
from torch_neuronsim import ProgramPass, nki
from torch_neuronsim.machine.memory import Tile

ORDER = [each.name for each in neuronsim_program_passes()]


def listing(block, context):
    """The instructions in issue order. A tile that has no address yet is numbered."""
    numbers = vars(block).setdefault("numbers", {})
    lines = []
    for position in block.issue_order or range(len(block.instructions)):
        instruction = block.instructions[position]
        line = f"{instruction.engine:6} {instruction}".replace("float32", "f32").replace(
            ", mergeable=True", ""
        )
        for _, view in instruction.operands():
            if isinstance(view.storage, Tile) and view.storage.address is None:
                line = line.replace("@?", f"%{numbers.setdefault(view.storage, len(numbers))}", 1)
        lines.append(line)
    return lines


@nki.jit
def repeated(row):
    return stored(nl.broadcast_to(nl.load(row), (64, 128)))


# The pass, a function, and the shapes of its arguments.
CASES = {
    "forward_copies": ("forward_copies", lambda x, w: x.softmax(-1).mT @ w, [(4, 8)] * 2),
    "merge_loads": ("merge_loads", lambda a, b: a.mT @ b, [(2, 4, 4), (2, 4, 4)]),
    "combine an activation": ("combine", lambda x: (x * 2 + 1).exp(), [(4, 8)]),
    "combine a sum": ("combine", lambda x: x.exp().sum(-1), [(4, 8)]),
    "broadcast": ("broadcast", lambda x: repeated(x), [(1, 128)]),
    "balance": ("balance", lambda x, y: x * y * 2, [(128, 512)] * 2),
    "prefetch": ("prefetch", lambda a, b: a.mT @ b, [(4, 4), (4, 8)]),
    "allocate": ("allocate", lambda x, y: x.exp() * y, [(4, 8)] * 2),
    "schedule": ("schedule", lambda x, y: x.exp() * y, [(4, 8)] * 2),
}


@pytest.mark.parametrize("case", CASES)
def test_listing(case, snapshot):
    name, fn, shapes = CASES[case]
    args = [torch.randn(shape) for shape in shapes]
    assert changes(ProgramPass, ORDER, name, listing, fn, args, logical_nc_config=1) == snapshot


def test_each_pass_has_a_listing():
    assert {name for name, *_ in CASES.values()} == set(ORDER)

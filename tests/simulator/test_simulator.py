"""The executor's shortcuts keep a program's values, and the timeline follows its dependences."""

import pytest
import torch
from torch.testing import assert_close

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from bare_core import device_ps, run


def test_a_load_is_not_forwarded_past_a_write_to_its_source_or_its_tile():
    def kernel(x, y):
        old, other = nl.load(x), nl.load(y)
        nl.store(x, nl.add(old, 1))
        nisa.memset(other[:, :2], 7)
        nl.store(y, nl.add(old, other))

    x, y = torch.randn(2, 4, 8)
    expected = x + 1, x + torch.cat([torch.full((4, 2), 7), y[:, 2:]], 1)
    run(kernel, x, y)
    assert_close((x, y), expected)


@pytest.mark.parametrize("through_another_tile", [False, True])
def test_a_copy_on_chip_is_not_forwarded_past_a_write_to_its_source(through_another_tile):
    def kernel(x):
        source, other = (nl.ndarray(x.shape, nl.float32, address=(0, 0)) for _ in range(2))
        nisa.tensor_scalar(source, nl.load(x), nl.multiply, 2.0)
        copy = nl.copy(source)
        later = other if through_another_tile else source
        nisa.memset(later, 7)
        nl.store(x, nl.add(copy, later))

    x = torch.randn(4, 8)
    expected = 2 * x + 7
    run(kernel, x)
    assert_close(x, expected)


def test_a_copy_that_gathers_partitions_into_one_row_is_read_where_it_lands():
    def kernel(x, y):
        row = nl.ndarray((1, 32), nl.float32)
        nisa.dma_copy(row, nl.add(nl.load(x), 1))
        nl.store(y, nl.multiply(row, 2))

    x, y = torch.randn(4, 8), torch.empty(1, 32)
    run(kernel, x, y)
    assert_close(y, (x.view(1, 32) + 1) * 2)


def test_a_dependent_chain_is_slower_than_independent_work():
    def time_of(chained):
        def kernel(x):
            tile = first = nl.load(x)
            for _ in range(1000):
                tile = nl.tanh(tile if chained else first)

        return device_ps(kernel, torch.randn(128, 1))

    assert time_of(chained=True) > 2 * time_of(chained=False)

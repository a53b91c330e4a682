"""Runs a few lines of the kernel language on arrays."""

import numpy as np

import torch_neuronsim.nki.language as nl
from torch_neuronsim import nki


def on_tiles(body, *arrays, **options):
    """Load the arrays, give the tiles to `body`, and bring back the tile or tiles that it returns."""

    @nki.jit(**options)
    def kernel(*tensors):
        tiles = body(*map(nl.load, tensors))
        return [stored(tile) for tile in tiles] if isinstance(tiles, list | tuple) else stored(tiles)

    return nki.simulate(kernel)(*arrays)


def stored(tile):
    out = nl.ndarray(tile.shape, tile.dtype, nl.shared_hbm)
    nl.store(out, tile)
    return out


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def integers(*shape, high=2**31, dtype=np.int32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, high, shape).astype(dtype)


def assert_close(got, want, tolerance=1e-5):
    """Integers must be equal."""
    if isinstance(got, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_close(*pair, tolerance)
        return
    assert got.shape == np.shape(want)
    if got.dtype.kind in "iub":
        np.testing.assert_array_equal(got, want)
    else:
        np.testing.assert_allclose(got.astype(np.float64), np.asarray(want, np.float64), tolerance, tolerance)

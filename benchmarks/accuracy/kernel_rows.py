"""The measured kernels, rebuilt from the descriptions of their loops, tiles and transfers."""

import functools

import torch
from timing import seconds

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from neuronsim_codegen.tiles.loops import pieces, shared
from torch_neuronsim.nki.language import ds


def steps(count, size, *moving):
    """The starts of equal steps, which share one block. `moving` pairs tensors with the axis that they step on."""
    spans = shared(
        pieces(count, size), lambda s: (len(s), [(x, s.start * x.strides[axis]) for x, axis in moving])
    )
    return (ds(span.start, len(span)) for span in spans)


def tiles(count, size):
    return [ds(span.start, len(span)) for span in pieces(count, size)]


def product(pairs):
    total = None
    for stationary, moving in pairs:
        total = total or nl.ndarray((stationary.shape[1], moving.shape[1]), nl.float32, nl.psum)
        nisa.nc_matmul(total, stationary, moving)
    return total


def transposed(tile):
    nisa.nc_transpose(result := nl.ndarray(tile.shape[::-1], nl.float32, nl.psum), tile)
    return nl.copy(result)


def store_products(out, stationaries, panels):
    """One row of tiles, gathered in SBUF and stored at once. `panels` has a wide moving tile for each k."""
    row = nl.ndarray(out.shape, out.dtype)
    for n in tiles(out.shape[1], 512):
        nisa.tensor_copy(
            row[:, n], product(zip(stationaries, (panel[:, n] for panel in panels), strict=True))
        )
    nl.store(out, row)


def ladder_tiled(a, b, c):
    for m in steps(4096, 128, (a, 1), (c, 0)):
        for n in tiles(8192, 512):
            total = product((nl.load(a[k, m]), nl.load(b[k, n])) for k in tiles(8192, 128))
            nl.store(c[m, n], nl.copy(total, c.dtype))


def ladder_blocked(rows, columns, a, b, c):
    for block in steps(4096, rows, (a, 1), (c, 0)):
        left = [[nl.load(a[k, block][:, m]) for k in tiles(8192, 128)] for m in tiles(rows, 128)]
        for stripe in tiles(8192, columns):
            # Two panels of fp32 exceed SBUF beside the left tiles, so each is loaded just before its use.
            for n in tiles(columns, 512):
                right = [nl.load(b[k, stripe][:, n]) for k in tiles(8192, 128)]
                for m, column in zip(tiles(rows, 128), left, strict=True):
                    nl.store(
                        c[block, stripe][m, n], nl.copy(product(zip(column, right, strict=True)), c.dtype)
                    )


def ladder_blocked_all(a, b, c):
    # In fp32 the sums take 128 KiB of a partition, which leaves room for half a block of A at a time.
    height = 4096 // a.dtype.itemsize
    for stripe in steps(8192, 1024, (b, 1), (c, 1)):
        sums = [nl.zeros((128, 1024), c.dtype) for _ in range(32)]
        for depth in tiles(8192, 1024):
            right = [nl.load(b[depth, stripe][k]) for k in tiles(1024, 128)]
            for block in tiles(4096, height):
                left = [nl.load(a[depth, block][k]) for k in tiles(1024, 128)]
                for n in tiles(1024, 512):
                    for m in tiles(height, 128):
                        total = product((x[:, m], y[:, n]) for x, y in zip(left, right, strict=True))
                        into = sums[(block.start + m.start) // 128][:, n]
                        nisa.tensor_tensor(into, into, total, nl.add)
        for m, total in zip(tiles(4096, 128), sums, strict=True):
            nl.store(c[m, stripe], nl.copy(total))


def _scan_state(delta, u, a, b, c, total):
    def every_channel(row):
        return nl.load(row.broadcast(0, 128))

    decay, state = (nl.ndarray(delta.shape, nl.float32) for _ in range(2))
    nisa.activation(decay, nl.exp, delta, scale=nl.load(a))
    drive = nl.multiply(nl.multiply(delta, u), every_channel(b))
    nisa.tensor_tensor_scan(state, decay, drive, 0.0, nl.multiply, nl.add)
    nisa.tensor_tensor(total, total, nl.multiply(state, every_channel(c)), nl.add)


def mamba_states_outside(delta, u, a, b, c, out):
    totals = [nl.zeros((128, out.shape[1]), nl.float32) for _ in tiles(out.shape[0], 128)]
    for state in tiles(16, 1):
        for lanes, total in zip(tiles(out.shape[0], 128), totals, strict=True):
            _scan_state(nl.load(delta[lanes]), nl.load(u[lanes]), a[lanes, state], b[state], c[state], total)
    for lanes, total in zip(tiles(out.shape[0], 128), totals, strict=True):
        nl.store(out[lanes], total)


def _rms_scale(parts):
    total = functools.reduce(
        nl.add, (nl.sum(nl.multiply(nl.square(x), 1 / 1024), 1, keepdims=True) for x in parts)
    )
    nisa.activation(total, "rsqrt", total)
    return total


def rmsnorm_matmul(x, w, out):
    for block in steps(4096, 1024, (x, 0), (out, 0)):
        left = []
        for m in tiles(1024, 128):
            row = nl.load(x[block][m])
            row = nl.multiply(nl.load(x[block][m]), _rms_scale(row[:, half] for half in tiles(1024, 512)))
            left.append([transposed(row[:, k]) for k in tiles(1024, 128)])
        for stripe in tiles(2048, 1024):
            right = [nl.load(w[k, stripe]) for k in tiles(1024, 128)]
            for m, column in zip(tiles(1024, 128), left, strict=True):
                store_products(out[block][m, stripe], column, right)


def bmm(a, b, c):
    for batch in steps(16, 1, (a, 0), (b, 0), (c, 0)):
        for stripe in tiles(4096, 1024):
            right = nl.load(b[batch.start, :, stripe])
            for block in tiles(4096, 1024):
                left = [transposed(nl.load(a[batch.start, block][m])) for m in tiles(1024, 128)]
                for m, stationary in zip(tiles(1024, 128), left, strict=True):
                    store_products(c[batch.start, block, stripe][m], [stationary], [right])


def transpose_matmul(a, b, c):
    for block in steps(4096, 1024, (a, 1), (c, 0)):
        left = [nl.load(a[k, block]) for k in tiles(2048, 128)]
        for stripe in tiles(10944, 1024):
            right = [nl.load(b[k, stripe]) for k in tiles(2048, 128)]
            for m in tiles(1024, 128):
                store_products(c[block, stripe][m], [x[:, m] for x in left], right)


def silu(x, out):
    for row in range(32):
        for part in tiles(7168, 1024):
            values, results = nl.load(x[:, row, part]), nl.ndarray((128, 1024), nl.float32)
            for half in tiles(1024, 512):
                nisa.activation(
                    decay := nl.ndarray((128, 512), nl.float32), nl.exp, values[:, half], scale=-1.0
                )
                nisa.tensor_tensor(
                    results[:, half], values[:, half], nl.reciprocal(nl.add(decay, 1.0)), nl.multiply
                )
            nl.store(out[:, row, part], results)


def vector_add(a, b, c):
    for step in steps(a.shape[0], 200, (a, 0), (b, 0), (c, 0)):
        for n in range(step.start, step.stop):
            nl.store(c[n], nl.add(nl.load(a[n]), nl.load(b[n])))


def row(kernel, dtype, *shapes):
    return lambda target: seconds(kernel, target, dtype, *shapes)


def ladder(kernel, dtype):
    return row(kernel, dtype, (8192, 4096), (8192, 8192), (4096, 8192))


def mamba(channels, length):
    wide, states = (channels, length), (16, length)
    return row(mamba_states_outside, torch.float32, wide, wide, (channels, 16), states, states, wide)


_RUNGS = {
    "tiled": ladder_tiled,
    "hoisted": functools.partial(ladder_blocked, 128, 512),
    "blocked-free": functools.partial(ladder_blocked, 256, 1024),
    "blocked-all": ladder_blocked_all,
}
_ADDS = [
    (25600, 1, 1),
    (25600, 128, 1),
    (25600, 128, 2),
    (25600, 128, 200),
    (256000, 128, 1000),
    (256000, 128, 2000),
]

ROWS = {
    **{f"matmul-ladder-trn1-{name}": ladder(kernel, torch.bfloat16) for name, kernel in _RUNGS.items()},
    **{f"matmul-ladder-trn2-fp32-{name}": ladder(kernel, torch.float32) for name, kernel in _RUNGS.items()},
    "autocomp-matmul-tiled": ladder(ladder_tiled, torch.bfloat16),
    "mamba-v1-c256-s512": mamba(256, 512),
    "mamba-v1-c4096-s512": mamba(4096, 512),
    "autocomp-mamba-v1-c256-s2048": mamba(256, 2048),
    "nkibench-rmsnorm-matmul": row(rmsnorm_matmul, torch.float32, (4096, 1024), (1024, 2048), (4096, 2048)),
    "nkibench-bmm": row(bmm, torch.float32, (16, 4096, 64), (16, 64, 4096), (16, 4096, 4096)),
    "nkibench-transpose-matmul": row(
        transpose_matmul, torch.float32, (2048, 4096), (2048, 10944), (4096, 10944)
    ),
    "nkibench-silu": row(silu, torch.float32, *[(128, 32, 7168)] * 2),
    **{
        f"vecadd-{chip}-n{count}-tile{p}x{f}": row(vector_add, torch.float32, *[(count // (p * f), p, f)] * 3)
        for chip in ("trn1", "trn2")
        for count, p, f in _ADDS
    },
}

# Rows whose notes show that AWS's compiler ran another kernel than the one described.
LEFT_OUT = {
    "mamba-v2-c4096-s512": "faster than its own Vector work allows, so a product was hoisted",
    "nkibench-matmul-add-rmsnorm": "the counters show most loads of the weights hoisted",
    "nkibench-matmul": "the counters show seven times the loads that are written",
    "nkibench-mamba": "the counters show 55 MB of spills",
}

"""DMA: transfers between HBM and SBUF. Each of the 16 engines serves 8 partitions."""

from dataclasses import dataclass, field

import torch

from .. import dtypes, patterns
from ..instruction import (
    DMA_REACH,
    HBM,
    SBUF,
    Engine,
    Generators,
    Instruction,
    Meaning,
    reads,
    require,
    updates,
    writes,
)
from ..memory import Memory, View
from ..targets import DMA_ENGINES, PARTITIONS, Target
from .gpsimd import require_in_range


def _run_length(view: View) -> int:
    """Elements that one descriptor can cover."""
    dims = patterns.coalesce(view.dims[view.memory is not Memory.HBM :])
    return dims[-1][0] if dims and dims[-1][1] == 1 else 1


@dataclass(eq=False, repr=False)
class Transfer(Instruction):
    """What all DMA instructions share: their cost, which is in nanoseconds on the DMA engines."""

    engines = (Engine.dma,)
    takes_int64 = True

    # Whether it goes on the queue that runs ahead, where no load that waits for compute holds it up.
    prefetch: bool = field(default=False, kw_only=True)

    def ends(self) -> tuple[View, View]:
        """The elements written and the elements read."""
        raise NotImplementedError

    def check(self, target: Target) -> None:
        dst, src = self.ends()
        require(dst.size == src.size, f"src has {src.size} elements and dst {dst.size}; they must match")
        require(src.dtype is dst.dtype or dtypes.int64 not in (src.dtype, dst.dtype), "int64 cannot be cast")

    def transfer_ns(self, target: Target) -> float:
        """Time on the busiest engine, which all the others finish within."""
        dst, src = self.ends()
        partitions = [view.shape[0] for view in (dst, src) if view.memory is not Memory.HBM]
        per_engine = PARTITIONS // DMA_ENGINES
        share = max((min(per_engine, count) / count for count in partitions), default=1 / DMA_ENGINES)
        run = min(_run_length(dst), _run_length(src))
        # In flight the elements have the width that they have in HBM.
        itemsize = (dst if dst.memory is Memory.HBM else src).dtype.itemsize
        run_ns = max(target.dma_descriptor_ns, run * itemsize / target.dma_engine_bytes_per_ns)
        return dst.size * share / run * run_ns

    def latency_ns(self, target: Target) -> float:
        """The part of the fixed latency that does not hold up the next transfer."""
        return max(0.0, target.dma_latency_ns - target.dma_issue_ns)

    def hbm_bytes(self) -> tuple[int, int]:
        """Bytes read from HBM, and bytes written to it."""
        written, read = (v.size * v.dtype.itemsize * (v.memory is Memory.HBM) for v in self.ends())
        return read, written


@dataclass(eq=False, repr=False)
class DmaCopy(Transfer):
    """dst = src, in row-major order. Unequal dtypes are cast on the way, through fp32."""

    name = "dma_copy"

    dst: View = writes(DMA_REACH)
    src: View = reads(DMA_REACH)
    # Whether a pass may join it with others. A kernel's own DMAs run as they are written.
    mergeable: bool = field(default=False, kw_only=True)

    def ends(self) -> tuple[View, View]:
        return self.dst, self.src

    def moved(self, target: Target) -> View | None:
        return self.src if self.src.dtype is self.dst.dtype else None

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        return self.copying(self.src, self.src.dtype is self.dst.dtype, generators)


def _selected(table: View, index: View) -> View:
    """A pattern as large and as scattered as the rows that `index` picks."""
    return table.ap([(0, index.shape[0]), *((stride, size) for size, stride in table.dims[1:])])


def _require_indirect(table: View, tile: View, index: View) -> None:
    require(index.shape == (tile.shape[0], 1), f"the index has shape {index.shape}, not [{tile.shape[0]}, 1]")
    require(index.dtype in (dtypes.int32, dtypes.uint32), "the index must be a 32-bit integer")
    require(table.dtype is tile.dtype, "an indirect DMA does not cast")


@dataclass(eq=False, repr=False)
class DmaGather(Transfer):
    """dst[p] = src[index[p]]. An index out of range is an error at run time."""

    name = "dma_copy"

    dst: View = writes(SBUF)
    src: View = reads(HBM)
    index: View = reads(SBUF)

    def ends(self) -> tuple[View, View]:
        return self.dst, _selected(self.src, self.index)

    def check(self, target: Target) -> None:
        _require_indirect(self.src, self.dst, self.index)
        super().check(target)

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        def gather(dst: torch.Tensor, table: torch.Tensor, index: torch.Tensor) -> None:
            rows = index.flatten().long()
            require_in_range(rows, len(table))
            dst.copy_(table[rows].reshape(dst.shape))

        return gather


@dataclass(eq=False, repr=False)
class DmaScatter(Transfer):
    """dst[index[p]] = src[p], in the order of the partitions, so the last of a repeated index stays."""

    name = "dma_copy"

    dst: View = updates(HBM)
    src: View = reads(SBUF)
    index: View = reads(SBUF)

    def ends(self) -> tuple[View, View]:
        return _selected(self.dst, self.index), self.src

    def check(self, target: Target) -> None:
        _require_indirect(self.dst, self.src, self.index)
        super().check(target)

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        def scatter(table: torch.Tensor, src: torch.Tensor, index: torch.Tensor) -> None:
            rows = index.flatten().long()
            require_in_range(rows, len(table))
            last = torch.tensor(list({row: p for p, row in enumerate(rows.tolist())}.values()))
            table[rows[last]] = src[last].reshape(-1, *table.shape[1:])

        return scatter


@dataclass(eq=False, repr=False)
class DmaScatterAdd(DmaScatter):
    """dst[index[p]] += src[p], summed in fp32. Repeated indices are served one after another."""

    name = "dma_compute"

    def check(self, target: Target) -> None:
        require(self.dst.dtype is not dtypes.int64, "sums are made in fp32, which cannot hold int64")
        super().check(target)

    def transfer_ns(self, target: Target) -> float:
        return 2 * super().transfer_ns(target)

    def hbm_bytes(self) -> tuple[int, int]:
        written = super().hbm_bytes()[1]
        return written, written

    def meaning(self, target: Target, generators: Generators) -> Meaning:
        dtype = self.dst.dtype

        def scatter_add(table: torch.Tensor, src: torch.Tensor, index: torch.Tensor) -> None:
            rows, slots = index.flatten().long().unique(return_inverse=True)
            require_in_range(rows, len(table))
            stored = table[rows]
            addends = dtypes.widen(src, dtype).reshape(-1, *table.shape[1:])
            dtypes.narrow(
                stored, dtypes.widen(stored, dtype).index_add(0, slots, addends), dtype, generators.rounding
            )
            table[rows] = stored

        return scatter_add

"""Makes one copy of a transpose that goes through the array byte by byte, as an exact one must before v3.

    b = bfloat16(bytes(x));  p = b[0::2]^T @ I + b[1::2]^T @ 256 I;  y = uint16(p)   ->   y = x^T

Every sum there is a whole number below 2^16, so nothing rounds. Steps that differ from this in any way are left alone.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator

from ...machine import dtypes
from ...machine.dtypes import DType
from ...machine.isa.gpsimd import AffineSelect
from ...machine.isa.tensor import NcMatmul
from ...machine.isa.vector import Memset, TensorCopy
from ...machine.memory import Tile, View
from .step import Step


def join_byte_transposes(steps: list[Step]) -> list[Step]:
    starts = [position for position, step in enumerate(steps) if _casts(step, dtypes.uint8, dtypes.bfloat16)]
    if not starts:
        return steps
    matcher = _Matcher(steps)
    joined: dict[int, Step | None] = {}
    for start in starts:
        joined |= matcher.match(start)
    kept = [(n, step) for n, each in enumerate(steps) if (step := joined.get(n, each))]
    used = {view.storage for n, step in kept if n not in matcher.constants for view in step.views}
    return [step for n, step in kept if n not in matcher.constants or step.views[0].storage in used]


def _casts(step: Step, source: DType, result: DType) -> bool:
    return isinstance(step.instruction, TensorCopy) and [view.dtype for view in step.views] == [
        result,
        source,
    ]


class _Matcher:
    def __init__(self, steps: list[Step]) -> None:
        self._steps = steps
        views = [view for step in steps for view in step.views]
        self._uses = Counter(view.storage for view in views)
        # The dtype in which the other steps see a tile, so that they can read it through the copy.
        self._dtypes = {
            view.storage: view.dtype for view in views if view.dtype not in (dtypes.uint8, dtypes.uint16)
        }
        writes = Counter(
            v.storage for step in steps for v, w in zip(step.views, step.writes, strict=True) if w
        )
        self._diagonals: dict[object, tuple[View, float]] = {}
        self.constants: set[int] = set()
        for position, (fill, select) in enumerate(itertools.pairwise(steps)):
            tile = fill.views[0] if fill.views else None
            if tile and _is_private(tile) and writes[tile.storage] == 2 and _make_diagonal(fill, select):
                assert isinstance(fill.instruction, Memset)
                self._diagonals[tile.storage] = tile, fill.instruction.value
                self.constants |= {position, position + 1}

    def match(self, start: int) -> dict[int, Step | None]:
        """What to put in the place of each step of the transpose that starts here, if one does."""
        widened, source = self._steps[start].views
        if source.ndim != 3 or widened.shape != source.shape:
            return {}
        rest = (n for n in range(start + 1, len(self._steps)) if n not in self.constants)
        taken = list(itertools.islice(rest, 4 * source.shape[1] + 2))
        for itemsize in (4, 2):
            positions = taken[: itemsize * source.shape[1] + itemsize // 2]
            steps = iter([self._steps[position] for position in positions])
            if source.shape[2] % itemsize == 0 and (copy := self._copy(widened, source, itemsize, steps)):
                return dict.fromkeys(positions) | {start: copy}
        return {}

    def _copy(self, widened: View, source: View, itemsize: int, steps: Iterator[Step]) -> Step | None:
        lanes, count, width = source.shape
        words = [self._word(widened, itemsize, word, steps) for word in range(itemsize // 2)]
        first = words[0]
        if first is None or not _is_private(widened) or self._uses[widened.storage] != 1 + count * itemsize:
            return None
        is_adjacent = all(each == first.ap(first.get_pattern(), word) for word, each in enumerate(words))
        in_bytes = [2 * n for n in (first.offset, *first.strides)] + [source.offset, *source.strides[:2]]
        if (
            not is_adjacent
            or source.strides[2] != 1
            or any(n % itemsize for n in in_bytes)
            or _meet(first, source)
        ):
            return None
        seen = [self._dtypes.get(view.storage) for view in (first, source)]
        plain = dtypes.int32 if itemsize == 4 else dtypes.int16
        dtype = next((each for each in seen if each and each.itemsize == itemsize), plain)
        offset, *strides = (n // itemsize for n in in_bytes[:4])
        dst = View(first.storage, dtype, (width // itemsize, count, lanes), tuple(strides), offset)
        return Step(None, [dst, source.view(dtype).permute((2, 1, 0))], (True, False))

    def _word(self, widened: View, itemsize: int, word: int, steps: Iterator[Step]) -> View | None:
        """Where the next steps put 16 bits of each element, transposed."""
        lanes, count, width = widened.shape
        *products, cast = list(itertools.islice(steps, 2 * count + 1)) or [Step(None, [], ())]
        if len(products) != 2 * count or not _casts(cast, dtypes.float32, dtypes.uint16):
            return None
        dst, bank = cast.views
        if not dst.shape == bank.shape == (width // itemsize, count, lanes) or not _is_private(bank):
            return None
        for step, (slot, byte) in zip(products, itertools.product(range(count), range(2)), strict=True):
            matmul = step.instruction
            if not isinstance(matmul, NcMatmul) or matmul.accumulate != bool(byte):
                return None
            diagonal, value = self._diagonals.get(matmul.moving.storage, (None, 0))
            plane = widened[:, slot, 2 * word + byte :: itemsize]
            if (
                not diagonal
                or value != 256**byte
                or step.views != [bank[:, slot], plane, diagonal[:lanes, :lanes]]
            ):
                return None
        return dst if self._uses[bank.storage] == 2 * count + 1 else None


def _make_diagonal(fill: Step, after: Step) -> bool:
    select, tile = after.instruction, fill.views[0]
    return (
        isinstance(fill.instruction, Memset)
        and isinstance(select, AffineSelect)
        and after.views == [tile, tile]
        and (tile.dtype, tile.ndim) == (dtypes.bfloat16, 2)
        and [tuple(loop) for loop in select.pattern] == [(-1, tile.shape[1])]
        and (select.channel_multiplier, select.offset, select.cmp_op, select.on_false_value)
        == (1, 0, "equal", 0)
    )


def _is_private(view: View) -> bool:
    """Whether nothing reaches the view's bytes through another tile, or from another block."""
    return isinstance(view.storage, Tile) and not (view.storage.resident or view.storage.pinned)


def _meet(first: View, second: View) -> bool:
    """The result is written sooner than it was, when the source may still lie at its address."""
    a, b = first.storage, second.storage
    assert isinstance(a, Tile) and isinstance(b, Tile) and a.address is not None and b.address is not None
    return (
        a.memory is b.memory
        and a.address < b.address + b.partition_bytes
        and b.address < a.address + a.partition_bytes
    )

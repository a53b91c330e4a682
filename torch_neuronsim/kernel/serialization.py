"""Traced blocks as JSON's plain values, and back. Nothing but instructions can come of them."""

import base64
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, cast

from ..machine import dtypes
from ..machine.instruction import Engine, Instruction
from ..machine.memory import Argument, Memory, Tile, View
from ..machine.program import Block, Call


def encode(calls: Sequence[tuple[Call, int]]) -> dict[str, Any]:
    """An operand is {"at": [buffer, ...]}: a position in HBM, or with ~ the number of a tile."""
    tiles: dict[Tile, int] = {}
    blocks = {block: number for number, block in enumerate(dict.fromkeys(call.block for call, _ in calls))}

    def plain(value: Any) -> Any:
        if type(value) is View:
            buffer = value.buffer
            number = (
                buffer.position if isinstance(buffer, Argument) else ~tiles.setdefault(buffer, len(tiles))
            )
            return {"at": (number, value.dtype.name, value.shape, value.strides, value.offset)}
        return {"bytes": base64.b64encode(value).decode()} if type(value) is bytes else value

    def row(instruction: Instruction) -> tuple[str, dict[str, Any]]:
        defaults = _defaults(cast(type, type(instruction)))
        given = {name: plain(x) for name, x in vars(instruction).items() if x is not defaults[name]}
        return type(instruction).__name__, given

    return {
        "blocks": [(block.name, list(map(row, block.instructions))) for block in blocks],
        "tiles": [(t.memory, t.partitions, t.partition_bytes, t.address, t.name) for t in tiles],
        "calls": [(blocks[block], list(shifts.items()), core) for (block, shifts), core in calls],
    }


def decode(content: dict[str, Any], arguments: Sequence[Argument], cores: int) -> list[tuple[Call, int]]:
    """The calls, with each position in HBM replaced by the argument that is given for it."""
    kinds = {kind.__name__: kind for kind in declarations()}
    tiles = [
        Tile(Memory(memory), partitions, size, address, pinned=address is not None, name=name)
        for memory, partitions, size, address, name in content["tiles"]
    ]

    def live(value: Any) -> Any:
        match value:
            case list():
                return tuple(map(live, value))
            case {"at": [int(number), name, shape, strides, offset]}:
                buffer = tiles[~number] if number < 0 else arguments[number]
                return View(buffer, dtypes.BY_NAME[name], tuple(shape), tuple(strides), offset)
            case {"bytes": str(text)}:
                return base64.b64decode(text)
        return value

    def instruction(kind: str, given: dict[str, Any]) -> Instruction:
        fields = {name: live(x) for name, x in given.items()}
        fields["engine"] = Engine(fields["engine"])
        return kinds[kind](**fields)

    blocks = [Block(name, [instruction(*row) for row in rows]) for name, rows in content["blocks"]]
    return [
        (Call(blocks[number], {arguments[n].position: shift for n, shift in shifts}), core % cores)
        for number, shifts, core in content["calls"]
    ]


def declarations(base: type[Instruction] = Instruction) -> Iterator[type[Instruction]]:
    """Every instruction that has been declared."""
    for kind in base.__subclasses__():
        if hasattr(kind, "name"):
            yield kind
        yield from declarations(kind)


@functools.cache
def _defaults(kind: type) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(kind)}

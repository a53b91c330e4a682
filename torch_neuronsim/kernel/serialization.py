"""Traced blocks as JSON's plain values, and back. Nothing but instructions can come of them."""

import base64
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, cast

from ..machine import dtypes
from ..machine.control import Affine, Assumption, Fork, If, Index, Loop, Read
from ..machine.instruction import Engine, Instruction
from ..machine.memory import Argument, Memory, Tile, View
from ..machine.program import Block, Call, Carried, KernelStep, calls_in


def encode(steps: Sequence[KernelStep]) -> dict[str, Any]:
    """An operand is {"at": [buffer, ...]}: a position in HBM, or with ~ the number of a tile."""
    tiles: dict[Tile, int] = {}
    blocks = {
        block: number for number, block in enumerate(dict.fromkeys(call.block for call in calls_in(steps)))
    }

    def plain(value: Any) -> Any:
        if type(value) is View:
            buffer = value.storage
            number = (
                buffer.position if isinstance(buffer, Argument) else ~tiles.setdefault(buffer, len(tiles))
            )
            return {"at": (number, value.dtype.name, value.shape, value.strides, value.offset)}
        return {"bytes": base64.b64encode(value).decode()} if type(value) is bytes else value

    def row(instruction: Instruction) -> tuple[str, dict[str, Any]]:
        defaults = _defaults(cast(type, type(instruction)))
        given = {name: plain(x) for name, x in vars(instruction).items() if x is not defaults[name]}
        return type(instruction).__name__, given

    def index(value: Index) -> Any:
        return value if isinstance(value, int) else (value.terms, value.constant)

    def rows(body: Sequence[Any]) -> list[Any]:
        return [step_row(step) for step in body]

    def step_row(step: KernelStep) -> tuple[Any, ...]:
        match step:
            case Call(block, shifts):
                return "call", blocks[block], [(n, index(shift)) for n, shift in shifts.items()]
            case Read(register, buffer, offset):
                return "read", register, buffer, index(offset)
            case Loop(counter, turns, body, assumption):
                return "loop", counter, index(turns), rows(body), assumption
            case If(condition, then, otherwise, assumption):
                return "if", index(condition), rows(then), rows(otherwise), assumption
        return "fork", list(map(rows, step.branches))

    def block_row(block: Block) -> tuple[Any, ...]:
        carried = [(tiles.setdefault(tile, len(tiles)), *ends) for tile, ends in block.carried.items()]
        return block.name, list(map(row, block.instructions)), block.sbuf_bytes, carried, block.core

    return {
        "blocks": list(map(block_row, blocks)),
        "tiles": [
            (t.memory, t.partitions, t.partition_bytes, t.address, t.resident, t.pinned, t.name)
            for t in tiles
        ],
        "steps": rows(steps),
    }


def from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """It had a list of calls, each with its core, and no tile outlived a block."""
    forks: list[list[list[Any]]] = []
    for block, shifts, core in content["calls"]:
        if not forks or any(forks[-1][core + 1 :]):
            forks.append([[], []])
        forks[-1][core].append(["call", block, shifts])
    return content | {
        "blocks": [[*row, None, [], 0] for row in content["blocks"]],
        "tiles": [[*row[:4], False, row[3] is not None, row[4]] for row in content["tiles"]],
        "steps": [["fork", branches] for branches in forks],
    }


def decode(content: dict[str, Any], arguments: Sequence[Argument]) -> tuple[KernelStep, ...]:
    """The steps, with each position in HBM replaced by the argument that is given for it."""
    kinds = {kind.__name__: kind for kind in declarations()}
    tiles = [Tile(Memory(memory), *rest) for memory, *rest in content["tiles"]]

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

    def block(name: str, rows: list[Any], sbuf_bytes: int | None, carried: list[Any], core: int) -> Block:
        ends = {tiles[number]: Carried(*both) for number, *both in carried}
        return Block(
            name, [instruction(*row) for row in rows], sbuf_bytes, carried=ends, core=int(bool(core))
        )

    def index(value: Any) -> Index:
        return value if isinstance(value, int) else Affine(*live(value))

    def steps(rows: list[Any]) -> tuple[KernelStep, ...]:
        return tuple(map(step, rows))

    def step(row: list[Any]) -> KernelStep:
        match row:
            case ["call", number, shifts]:
                return Call(blocks[number], {arguments[n].position: index(shift) for n, shift in shifts})
            case ["read", register, buffer, offset]:
                return Read(register, arguments[buffer].position, index(offset))
            case ["loop", counter, turns, body, assumed]:
                return Loop(counter, index(turns), steps(body), assumed and Assumption(*live(assumed)))
            case ["if", condition, then, otherwise, assumed]:
                return If(
                    index(condition), steps(then), steps(otherwise), assumed and Assumption(*live(assumed))
                )
            case ["fork", [*branches]] if len(branches) <= 2:
                return Fork(tuple(map(steps, branches)))
        raise ValueError(f"{row[:1]} is no step")

    blocks = [block(*row) for row in content["blocks"]]
    return steps(content["steps"])


def declarations(base: type[Instruction] = Instruction) -> Iterator[type[Instruction]]:
    """Every instruction that has been declared."""
    for kind in base.__subclasses__():
        if hasattr(kind, "name"):
            yield kind
        yield from declarations(kind)


@functools.cache
def _defaults(kind: type) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(kind)}

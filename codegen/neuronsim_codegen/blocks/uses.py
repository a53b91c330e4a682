"""Which instructions write each buffer of a block, and which read it."""

from collections import defaultdict

from torch_neuronsim.machine.memory import Argument, Tile, View
from torch_neuronsim.machine.program import Block


class Uses:
    def __init__(self, block: Block) -> None:
        self.writers: dict[Tile | Argument, list[int]] = defaultdict(list)
        self.readers: dict[Tile | Argument, list[int]] = defaultdict(list)
        for position, instruction in enumerate(block.instructions):
            for role, view in instruction.operands():
                if role.writes:
                    self.writers[view.storage].append(position)
                if role.reads:
                    self.readers[view.storage].append(position)

    def only_writer(self, view: View) -> int | None:
        """The one instruction that writes the view's tile, if the tile is the block's own and has just one."""
        writers = self.writers[view.storage]
        is_own = isinstance(view.storage, Tile) and not view.storage.resident
        return writers[0] if is_own and len(writers) == 1 else None

    def is_settled(self, view: View, position: int) -> bool:
        """Whether nothing writes the view's buffer from that position on."""
        writers = self.writers[view.storage]
        return not writers or writers[-1] < position

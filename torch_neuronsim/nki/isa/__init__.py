"""`nki.isa`: one call emits one instruction, which writes into `dst`.

The signatures are AWS's. An instruction's rules, meaning and cost are in its declaration in `machine.isa`.
"""

import enum

from ...machine.errors import ProgramError
from ...machine.instruction import Engine, Instruction
from ...machine.isa.accumulator import ReduceCmd
from .. import _context, _exports
from ._dma import *  # noqa: F403
from ._engines import *  # noqa: F403
from ._gpsimd import *  # noqa: F403
from ._mx import *  # noqa: F403
from ._registers import *  # noqa: F403

engine, reduce_cmd = Engine, ReduceCmd
tensor_engine, vector_engine, scalar_engine = Engine.tensor, Engine.vector, Engine.scalar
gpsimd_engine, unknown_engine = Engine.gpsimd, Engine.unknown
NkiInstruction, NkiValidationError = Instruction, ProgramError


class nc_version(enum.IntEnum):
    gen2 = 2
    gen3 = 3
    gen4 = 4


def get_nc_version() -> nc_version:
    return nc_version(_context.target().generation)


def get_nc_sub_version() -> int:
    return 0


__all__ = _exports.exports(globals())


def __dir__() -> list[str]:
    return __all__

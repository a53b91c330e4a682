"""The largest programs that are built. They bound the memory that a slip in a size can take."""

from ..machine.errors import ProgramError

# A block that is called many times is written once, so a program may execute far more than this.
MAX_INSTRUCTIONS = 2_000_000
MAX_CALLS = 2_000_000
MAX_ELEMENTS = 1 << 41

# The instructions that a user's kernel may write with no progress through its tensors.
INSTRUCTION_BUDGET = 250_000
# About the memory that an instruction takes. A constant counts as one for each so many of its bytes.
INSTRUCTION_BYTES = 512


class LimitError(ProgramError):
    """A program is past one of these."""


def too_large(subject: str, limit: int, unit: str) -> LimitError:
    return LimitError(
        f"{subject} has more than {limit:,} {unit}, which is the simulator's limit; use smaller sizes, larger "
        "tiles or more ranks"
    )

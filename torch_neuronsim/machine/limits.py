"""The largest programs that are built. They bound the memory that a slip in a size can take."""

from .errors import ProgramError

# A block that is called many times is written once, so a program may execute far more than this.
MOST_INSTRUCTIONS = 2_000_000
MOST_CALLS = 2_000_000
MOST_ELEMENTS = 1 << 41


class LimitError(ProgramError):
    """A program is past one of these."""


def too_large(subject: str, limit: int, unit: str) -> LimitError:
    return LimitError(
        f"{subject} has more than {limit:,} {unit}, which is the simulator's limit; use smaller sizes, larger "
        "tiles or more ranks"
    )

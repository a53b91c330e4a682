"""What the machine refuses, before a run and during one."""


class ProgramError(ValueError):
    """A program breaks a rule of the machine, and cannot be run."""


class IndexFault(IndexError):
    """A running program met an index that is out of range."""


class AssertionFault(RuntimeError):
    """A running program found that a condition which it asserts is false."""


class DivisionFault(RuntimeError):
    """A running program divided an integer by zero."""


class RankError(RuntimeError):
    """A rank in another process has died, or did not come in time."""

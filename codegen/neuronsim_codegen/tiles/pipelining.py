"""Software pipelining: each step of a loop runs one stage behind the step before it.

The scheduler fills an engine's gaps in program order. Written step by step, a chain through several engines leaves only
gaps that are too short for the next step's work.
"""

from collections.abc import Iterable, Iterator

# A generator that emits a step's instructions, and yields between its stages.
Stages = Iterator[None]


def pipeline(steps: Iterable[Stages]) -> None:
    """Newer steps go first, so an engine has their work while the older ones' inputs are on their way."""
    running: list[Stages] = []
    for step in steps:
        running = _advanced([step, *running])
    while running:
        running = _advanced(running)


def _advanced(running: list[Stages]) -> list[Stages]:
    return [step for step in running if next(step, step) is None]

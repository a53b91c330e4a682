"""The `neuronsim` command. A subcommand is a module with `add_to`, and imports torch only when it runs."""

import argparse
from collections.abc import Sequence

from . import run

_SUBCOMMANDS = (run,)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="neuronsim", description="PyTorch on a simulated AWS NeuronCore.")
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for each in _SUBCOMMANDS:
        each.add_to(subcommands)
    arguments = parser.parse_args(argv)
    return arguments.act(arguments)

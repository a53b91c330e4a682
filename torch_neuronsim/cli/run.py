"""`neuronsim run`: Python itself, with AWS's import names resolved in it and in every Python that it starts."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import Any


def add_to(subcommands: Any) -> None:
    summary = "run a script that was written for torch_neuronx or neuronx_distributed"
    parser = subcommands.add_parser(
        "run", help=summary, description=summary, usage="%(prog)s [-h] (SCRIPT | -m MODULE) [ARGS ...]"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("words", nargs=argparse.PARSER, metavar="SCRIPT", help="the script and its arguments")
    parser.set_defaults(act=_run)


def _run(arguments: argparse.Namespace) -> int:
    command = [sys.executable, *(["-m"] if arguments.is_module else []), *arguments.words]
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    if os.name == "posix":
        os.execve(sys.executable, command, environment)
    return subprocess.call(command, env=environment)

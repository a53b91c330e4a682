"""Runs the `neuronsim` command in this process, which spares each test the import of torch."""

import contextlib
import io
import json
from typing import NamedTuple

from torch_neuronsim.cli import main


class Done(NamedTuple):
    code: int
    out: str
    err: str


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            code = main(list(map(str, words)))
        except SystemExit as exit:
            code = exit.code
    return Done(code, out.getvalue(), err.getvalue())


def printed(*words):
    done = command(*words)
    assert done.code == 0, done.err
    return done.out


def answer(*words):
    return json.loads(printed(*words, "--json"))


def refusal(*words):
    done = command(*words)
    assert (done.code, done.out) == (2, "") and "Traceback" not in done.err
    return done.err

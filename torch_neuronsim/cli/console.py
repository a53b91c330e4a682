"""What commands show. Standard output has the answer alone; progress, warnings and errors go to the other."""

import contextlib
import functools
import itertools
import json
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ..errors import FallbackError, PluginError, outside_line
from ..reports.tables import to_csv

# Errors whose text is written for users. Any other is told with its type and its line.
_SELF_EXPLAINING = (ValueError, OSError, FallbackError, PluginError)
_DYNAMOS_ADVICE = re.compile(r"\s*(from user code:|Set TORCHDYNAMO_VERBOSE).*", re.DOTALL)


def print_json(answer: Any) -> None:
    print(json.dumps(answer, indent=2))


def print_csv(rows: Iterable[Mapping[str, Any]]) -> None:
    # Standard output ends lines as the platform does.
    print(to_csv(rows).replace("\r\n", "\n"), end="")


@contextlib.contextmanager
def progress(task: str, steps: int | None = None) -> Iterator[Callable[[str], None]]:
    """A progress bar, if there is a terminal. Call what this yields as each step begins."""
    with contextlib.ExitStack() as stack:
        begin = stack.enter_context(_bar(task, steps)) if sys.stderr.isatty() else lambda step: None
        # What a user's model prints is no part of the answer.
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        yield begin


@contextlib.contextmanager
def _bar(task: str, steps: int | None) -> Iterator[Callable[[str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    label = TextColumn("{task.description}", markup=False)
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), label
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task_id, completed = bar.add_task(task, total=steps), itertools.count()
        yield lambda step: bar.update(task_id, description=f"{task}: {step}", completed=next(completed))


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Each warning is one line, shown once."""
    show = functools.cache(lambda text: print(f"neuronsim: warning: {text}", file=sys.stderr))
    # It logs a traceback for each error that it is about to raise.
    logging.getLogger("torch._subclasses.fake_tensor").addFilter(lambda record: not record.exc_info)
    with warnings.catch_warnings():
        # It is about transformers' own code, which the user cannot change.
        warnings.filterwarnings(
            "ignore", r"(?s)Dynamo detected a call to a `functools.lru_cache`.*transformers"
        )
        warnings.showwarning = lambda warning, *_, **__: show(str(warning))
        yield


def error_message(error: BaseException) -> str:
    """The cause of an error, without what Dynamo wraps around it."""
    error = getattr(error, "inner_exception", error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, _SELF_EXPLAINING):
        return str(error).strip()
    traced = getattr(error, "real_stack", None)
    where = f" (at {traced[-1].filename}:{traced[-1].lineno})" if traced else outside_line(error)
    text = _DYNAMOS_ADVICE.sub("", str(error)).strip()
    return f"{type(error).__name__}: {text}{where}\nAdd --traceback to see where it came from."

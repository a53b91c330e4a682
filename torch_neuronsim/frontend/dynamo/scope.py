"""What surrounds each call of a function that `torch.compile` gave our backend."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ... import environment
from ..._torch import dynamo_config, tree_map_only
from ...extensions.fingerprint import fingerprint
from . import graph_breaks

_running: ContextVar[tuple[object, Sequence[object]]] = ContextVar("running", default=(None, ()))


class CallScope:
    """`keywords` are those that Dynamo passes to the backend.

    Dynamo takes two backends with equal keywords for one, and keeps the first's graphs. So the keywords
    must hold every setting, and must not follow the caller's later edits.
    """

    def __init__(self, keywords: dict[str, Any], function: object) -> None:
        self._keywords, self._function, self._variables = keywords, function, environment.snapshot()
        if isinstance(options := keywords.get("options"), Mapping):
            keywords["options"] = tree_map_only(set, copy.copy, dict(options))

    @contextmanager
    def __call__(self, arguments: Sequence[object]) -> Iterator[None]:
        options = self._keywords.get("options", {})
        if "identity" not in self._keywords:
            self._keywords["identity"] = environment.snapshot() | self._variables, _contents(options)
        token = _running.set((self._function, arguments))
        try:
            with (
                environment.pinned(self._keywords["identity"][0]),
                dynamo_config.patch(allow_rnn=True),
                graph_breaks.watching(options.get("fallback", "warn")),
            ):
                yield
        finally:
            _running.reset(token)


def running_call() -> tuple[object, Sequence[object]]:
    """What was given to `torch.compile`, and its arguments, for the innermost call that is running."""
    return _running.get()


def _contents(options: Mapping[str, Any]) -> object:
    """Of the plugins and the kernel files, which may change while the options that name them stay equal."""
    plugins, kernels = options.get("plugins"), options.get("kernels")
    files = filter(os.path.isfile, map(str, kernels)) if isinstance(kernels, list | tuple) else ()
    return plugins and fingerprint((), plugins), [os.stat(path).st_mtime_ns for path in files]

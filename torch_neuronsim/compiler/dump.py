"""Writes each stage of a compile to the folder that the `dump_dir` option names."""

import difflib
import itertools
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import OptionError
from ..files import write_atomically
from .passes import GraphPass, ProgramPass


class Dump:
    """One graph's folder. With no `dump_dir` it is false, and callers skip making the texts."""

    def __init__(self, root: str | None, phase: str) -> None:
        self._folder: Path | None = None
        if root is None:
            return
        try:
            Path(root).mkdir(parents=True, exist_ok=True)
            for number in itertools.count():
                self._folder = Path(root, _file_name(f"{number:03}_{phase}"))
                if not any(Path(root).glob(f"{number:03}_*")):
                    with suppress(FileExistsError):
                        self._folder.mkdir()
                        break
        except OSError as error:
            raise OptionError(
                f"dump_dir {root!r} cannot be written ({error}); name another folder."
            ) from None

    def __bool__(self) -> bool:
        return self._folder is not None

    def write(self, name: str, text: str) -> None:
        assert self._folder is not None
        write_atomically(self._folder / _file_name(name), text.encode())


class History:
    """Writes the graph or block as each pass leaves it, what the pass changed, and the time that it took."""

    def __init__(self, dump: Dump, show: Callable[[], str]) -> None:
        self._dump, self._show = dump, show
        self._times: list[str] = []
        if dump:
            self._stem, self._text = "00_input", show()
            dump.write("00_input.txt", self._text)

    @contextmanager
    def step(self, each: GraphPass | ProgramPass) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if not self._dump:
            return
        self._times.append(f"{(time.perf_counter() - start) * 1e3:10.2f} ms  {each}\n")
        stem, text = f"{len(self._times):02}_{each.name}", self._show()
        diff = difflib.unified_diff(self._text.splitlines(), text.splitlines(), self._stem, stem, lineterm="")
        self._dump.write(f"{stem}.txt", text)
        self._dump.write(f"{stem}.diff", "".join(f"{line}\n" for line in diff))
        self._dump.write("pass_times.txt", "".join(self._times))
        self._stem, self._text = stem, text


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.=-]", "_", name)

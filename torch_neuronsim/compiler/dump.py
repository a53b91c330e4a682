"""Writes each stage of a compile to the folder that the `dump_dir` option names."""

import itertools
import re
from pathlib import Path

from ..errors import OptionError
from ..files import write_atomically


class Dump:
    """One graph's folder. With no `dump_dir` it is false, and callers skip making the texts."""

    def __init__(self, root: str | None, phase: str) -> None:
        self._folder: Path | None = None
        if root is None:
            return
        try:
            Path(root).mkdir(parents=True, exist_ok=True)
            for number in itertools.count():
                self._folder = Path(root, f"{number:03}_{phase}")
                if not any(Path(root).glob(f"{number:03}_*")) and _created(self._folder):
                    break
        except OSError as error:
            raise OptionError(
                f"dump_dir {root!r} cannot be written ({error}); name another folder."
            ) from None

    def __bool__(self) -> bool:
        return self._folder is not None

    def write(self, name: str, text: str) -> None:
        assert self._folder is not None
        write_atomically(self._folder / re.sub(r"[^\w.=-]", "_", name), text.encode())


def _created(folder: Path) -> bool:
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True

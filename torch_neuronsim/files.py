"""Atomic writes, and reads with a limit on size."""

import contextlib
import math
import os
import re
import stat
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

import charset_normalizer
import psutil

# Of settings, indexes and source. Weights have a limit of their own.
LARGEST_TEXT = 16 << 20

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]

Folder: TypeAlias = str | os.PathLike[str] | None


def write_atomically(path: Path, content: bytes) -> None:
    write_together([(path, content)])


def write_together(files: Iterable[tuple[Path, bytes]]) -> None:
    """Write several files, and replace none until all are written. Links, pipes and permissions are kept."""
    renames: dict[Path, Path] = {}
    try:
        for path, content in files:
            try:
                _write_temporary(path, content, renames)
            except OSError as error:
                raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        for temporary, destination in renames.items():
            os.replace(temporary, destination)
    finally:
        for temporary in renames:
            temporary.unlink(missing_ok=True)


def _write_temporary(path: Path, content: bytes, renames: dict[Path, Path]) -> None:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        mode = None
    if mode is not None and not stat.S_ISREG(mode):
        path.write_bytes(content)
        return
    destination = Path(os.path.realpath(path))
    temporary = destination.with_name(f".{uuid.uuid4().hex}.partial")
    renames[temporary] = destination
    with temporary.open("wb") as file:
        if mode is not None:
            # Some file systems have no permissions to set.
            with contextlib.suppress(PermissionError):
                temporary.chmod(stat.S_IMODE(mode))
        file.write(content)


def refuse_if_too_large(path: str | os.PathLike[str]) -> None:
    """For files of weights, which are read whole: the limit is this machine's memory."""
    size, memory = os.path.getsize(path), psutil.virtual_memory().total
    if size > memory:
        raise ValueError(
            f"{os.fspath(path)} has {size:,} bytes, and this machine {memory:,} of memory. Use a larger "
            "machine, or estimate the model from its config, which needs no weights."
        )


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    refuse_if_too_large(path)
    return Path(path).read_bytes()


def read_text(path: str | os.PathLike[str], largest_bytes: int = LARGEST_TEXT) -> str:
    """A file's text in any of the encodings that editors and shells save, with plain newlines and spaces."""
    with Path(path).expanduser().open("rb") as file:
        content = file.read(largest_bytes + 1)
    if len(content) > largest_bytes:
        raise ValueError(f"{os.fspath(path)} is too large: it may have {largest_bytes:,} bytes at most.")
    # The caller's parser judges the text, so no threshold on how much it resembles prose applies.
    decoded = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf).best()
    if decoded is None or "\0" in str(decoded):
        raise ValueError(
            f"{os.fspath(path)} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8 text, "
            "or a spreadsheet as CSV."
        )
    text = re.sub("\r*\n|\r", "\n", str(decoded))
    return text.replace("\ufeff", "").replace("\xa0", " ").removesuffix("\x1a")

"""Writing files so that a reader, or a crash, never sees half of one, and reading those that people wrote."""

import codecs
import contextlib
import os
import re
import stat
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

import psutil

# Of settings, indexes and source. Weights have a limit of their own.
LARGEST_TEXT = 16 << 20

Folder: TypeAlias = str | os.PathLike[str] | None


def write_atomically(path: Path, content: bytes) -> None:
    write_together([(path, content)])


def write_together(files: Iterable[tuple[Path, bytes]]) -> None:
    """No file is replaced until all are written. As with `open`, links, pipes and permissions stay."""
    drafts: dict[Path, Path] = {}
    try:
        for path, content in files:
            try:
                _write_draft(path, content, drafts)
            except OSError as error:
                raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        for draft, place in drafts.items():
            os.replace(draft, place)
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)


def _write_draft(path: Path, content: bytes, drafts: dict[Path, Path]) -> None:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        mode = None
    if mode is not None and not stat.S_ISREG(mode):
        path.write_bytes(content)
        return
    place = Path(os.path.realpath(path))
    drafts[draft := place.with_name(f".{uuid.uuid4().hex}.partial")] = place
    with draft.open("wb") as file:
        if mode is not None:
            # Some file systems have no permissions to set.
            with contextlib.suppress(PermissionError):
                draft.chmod(stat.S_IMODE(mode))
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
    try:
        text = content.decode(_encoding(content))
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ValueError(f"{os.fspath(path)} is not text. Save it as plain text, or a spreadsheet as CSV.")
    return re.sub("\r*\n|\r", "\n", text).replace("\ufeff", "").replace("\xa0", " ").removesuffix("\x1a")


def _encoding(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return {0: "utf-16-be", 1: "utf-16-le"}.get(content.find(b"\0"), "utf-8")

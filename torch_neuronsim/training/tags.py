"""A folder of checkpoints, one for each tag. At every moment, each tag that was ever finished can be loaded.

`checkpoint` marks a tag as begun, and `done`, which holds the format and the layout of ranks, as finished. While
a finished tag is written again, its old files stay linked in `.previous`, which readers take in its place.
"""

import json
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from .. import envelope
from ..files import read_text, write_atomically

VERSION = 1

_BEGUN, _DONE, _PREVIOUS, _PARTIAL = "checkpoint", "done", ".previous", ".previous.partial"
# In the order of their removal.
_ENTRIES = (_DONE, "model", "optim", "scheduler.pt", "user_content.pt")


class Checkpoint(NamedTuple):
    """A finished checkpoint, whose files are in `files`. One that another program made has no `sizes`."""

    number: int
    time_ns: int
    tag: Path
    files: Path
    sizes: dict[str, int]


def folder_of(root: Path, tag: object) -> Path:
    if str(tag).startswith(".") or Path(str(tag)).name != str(tag):
        raise ValueError(f"A tag names one folder, so {str(tag)!r} may not hold a slash or begin with a dot")
    return root / str(tag)


def finished(tag: Path) -> Checkpoint | None:
    for files in (tag, tag / _PREVIOUS):
        marker = files / _DONE
        if marker.is_file():
            metadata = _read_metadata(marker)
            return Checkpoint(
                metadata.get("number", 0), marker.stat().st_mtime_ns, tag, files, metadata.get("sizes", {})
            )
    return None


def all_finished(root: Path) -> list[Checkpoint]:
    """From the oldest to the newest."""
    return sorted(filter(None, map(finished, _tags_in(root))))


def begin(tag: Path) -> None:
    found = [name for name in _ENTRIES if (tag / name).exists()]
    if found and not (tag / _BEGUN).is_file():
        raise FileExistsError(
            f"{tag} is no checkpoint, and a save would replace its {found[0]}; choose another tag"
        )
    tag.mkdir(parents=True, exist_ok=True)
    if (tag / _DONE).exists():
        _remove(tag / _PREVIOUS, tag / _PARTIAL)
        others = {each.name for each in tag.iterdir()} - set(_ENTRIES)
        shutil.copytree(tag, tag / _PARTIAL, ignore=lambda *_: others, copy_function=_link)
        (tag / _PARTIAL).rename(tag / _PREVIOUS)
    _remove(*(tag / name for name in _ENTRIES))
    write_atomically(tag / _BEGUN, b"")


def finish(root: Path, tag: Path, sizes: dict[str, int]) -> None:
    """Tags are numbered, because clocks differ between machines, and a copy of the folder loses its times."""
    number = 1 + max((each.number for each in all_finished(root)), default=0)
    write_atomically(tag / _DONE, json.dumps({"version": VERSION, "number": number, "sizes": sizes}).encode())
    _remove(tag / _PREVIOUS)


def prune(root: Path, count: int) -> None:
    """Keep the newest finished tags. Only what a save wrote is removed."""
    kept = {each.tag for each in all_finished(root)[-count:]}
    for tag in set(_tags_in(root)) - kept:
        if (tag / _BEGUN).is_file():
            _remove(
                tag / _PREVIOUS / _DONE, *(tag / name for name in (*_ENTRIES, _PREVIOUS, _PARTIAL, _BEGUN))
            )
            if not any(tag.iterdir()):
                tag.rmdir()


def _tags_in(root: Path) -> list[Path]:
    """The empty tag is the folder itself."""
    return [root, *(each for each in root.glob("[!.]*") if each.is_dir())]


def _read_metadata(marker: Path) -> dict[str, Any]:
    try:
        metadata = json.loads(read_text(marker))
    except ValueError:
        return {}
    if not isinstance(metadata, dict):
        return {}
    envelope.check_version(marker.parent, metadata.get("version", 0), VERSION, RuntimeError)
    return metadata


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

"""A folder of checksummed entries with a cap on its size, which processes share without locks."""

from __future__ import annotations

import contextlib
import os
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import platformdirs

from .. import envelope
from ..errors import OptionError
from ..files import write_atomically

VERSION = 1

_DEFAULT_CAP_MB = 1024
_PAGE_BYTES = 4096
# Eviction reads the whole folder, so it frees enough to be rare.
_SHARE_KEPT = 0.75
_LEDGER = "neuronsim.ledger"
_SHARD = "[0-9a-f][0-9a-f]"

_unwritable: set[Path] = set()


class Store(NamedTuple):
    """A key may have several entries, which differ in their `variant`."""

    root: Path
    cap_bytes: float

    @classmethod
    def from_environment(cls, chosen: str | None = None) -> Store:
        places = chosen, os.environ.get("NEURONSIM_CACHE_DIR"), os.environ.get("NEURON_COMPILE_CACHE_URL")
        root = next(filter(None, map(_folder, places)), None) or platformdirs.user_cache_dir(
            "torch-neuronsim"
        )
        cap = os.environ.get("NEURONSIM_CACHE_MAX_MB") or str(_DEFAULT_CAP_MB)
        if not cap.replace(".", "", 1).isdecimal():
            raise OptionError(f"NEURONSIM_CACHE_MAX_MB is {cap!r}; set it to a number of megabytes.")
        return cls(Path(os.path.expanduser(root)), float(cap) * 2**20)

    def read(self, key: str, variant: str = "") -> bytes | None:
        """The entry's content, or None if it is missing, damaged or of another format."""
        path = self._path(key, variant)
        try:
            stored = path.read_bytes() if path.stat().st_size <= self.cap_bytes else b""
            label, compressed = envelope.unwrap(stored, VERSION, path.name)
        except (OSError, envelope.FormatError):
            return None
        if label != _label(path):
            return None
        self.touch(key, variant)
        return zlib.decompress(compressed)

    def touch(self, key: str, variant: str = "") -> bool:
        """Mark the entry as used, and say whether that could be done."""
        try:
            os.utime(self._path(key, variant))
        except OSError:
            return False
        return True

    def variants(self, key: str) -> list[str]:
        try:
            names = os.listdir(self._path(key, "").parent)
        except OSError:
            return []
        return sorted(name[len(key) : -len(".entry")] for name in names if name.startswith(key))

    def write(self, key: str, content: bytes, variant: str = "") -> None:
        path = self._path(key, variant)
        stored = envelope.wrap(VERSION, _label(path), zlib.compress(content, 1))
        if self.root in _unwritable or len(stored) > self.cap_bytes:
            return
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, stored)
            self._account(_pages(len(stored)))
        except OSError as error:
            # A file that vanished was evicted by another process, or the user is clearing the folder.
            if not (isinstance(error, FileNotFoundError) and self.root.is_dir()):
                _unwritable.add(self.root)
                warnings.warn(
                    f"The compile cache in {self.root} cannot be written ({error}), so new compiles are not "
                    "kept. Set NEURONSIM_CACHE_DIR to another folder, or pass the option cache=False.",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def usage(self) -> tuple[int, int]:
        """How many entries there are, and the bytes of the pages that they take."""
        pages = [pages for _, pages, _ in self._files()]
        return len(pages), sum(pages) * _PAGE_BYTES

    def clear(self) -> None:
        for path in (*(path for _, _, path in self._files()), self.root / _LEDGER):
            path.unlink(missing_ok=True)

    def _path(self, key: str, variant: str) -> Path:
        return self.root / key[:2] / f"{key}{variant}.entry"

    def _account(self, pages: int) -> None:
        """The ledger has a byte for each page in use. Appends are atomic, so its length is a shared counter."""
        with open(self.root / _LEDGER, "ab", buffering=0) as ledger:
            ledger.write(bytes(pages))
            counted = ledger.tell()
            if counted * _PAGE_BYTES > self.cap_bytes:
                kept = self._evict()
                ledger.truncate(kept + max(0, os.fstat(ledger.fileno()).st_size - counted))

    def _evict(self) -> int:
        """Delete the entries that were used longest ago. Returns the pages that are left."""
        files = sorted(self._files())
        left = sum(pages for _, pages, _ in files)
        for _, pages, path in files:
            if left * _PAGE_BYTES <= self.cap_bytes * _SHARE_KEPT:
                break
            path.unlink(missing_ok=True)
            left -= pages
        return left

    def _files(self) -> Iterator[tuple[int, int, Path]]:
        """Our own files alone, with the temporary files of writers that died: the folder may hold others."""
        for pattern in (f"{_SHARD}/{_SHARD}*.entry", f"{_SHARD}/.*.partial"):
            for path in self.root.glob(pattern):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    yield status.st_mtime_ns, _pages(status.st_size), path


def _folder(place: str | None) -> str | None:
    """The local folder that a path or URL names. A remote cache only warns, so that its script still runs."""
    if not place or "://" not in place:
        return place
    url = urlsplit(place)
    if url.scheme == "file" and url.netloc in ("", "localhost"):
        return unquote(url.path)
    warnings.warn(
        f"The compile cache cannot be at {place}, which is no local folder, so that setting is passed over.",
        RuntimeWarning,
        stacklevel=1,
    )
    return None


def _label(path: Path) -> bytes:
    """An entry's metadata, which makes it of no use under another key or to another version."""
    return f"cache entry {VERSION} {path.name}".encode()


def _pages(nbytes: int) -> int:
    return -(-nbytes // _PAGE_BYTES)

"""The compiler's work folder."""

import datetime
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from ..files import Folder, write_atomically
from .artifacts import ModelBuilderConstants

_LONGEST_NAME_BYTES = 200


def new_folder(root: Folder, key: str) -> Path:
    """`<root>/<key>/<timestamp>`, which no other call has."""
    parent = Path(root or ModelBuilderConstants.DEFAULT_COMPILER_WORKDIR).absolute() / _as_name(key)
    parent.mkdir(parents=True, exist_ok=True)
    while True:
        folder = parent / datetime.datetime.now().isoformat(timespec="microseconds").replace(":", "-")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder


def write_files(files: Mapping[Path, bytes | str]) -> None:
    for path, content in files.items():
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, content.encode(errors="replace") if isinstance(content, str) else content)


def _as_name(key: str) -> str:
    """The key itself, save for what a file system would read as a path, or refuse."""
    unsafe = r"[/\\%\x00-\x1f\ud800-\udfff]"
    name = re.sub(unsafe, lambda found: quote(found[0], safe="", errors="surrogatepass"), key)
    if not name.strip("."):
        name = name.replace(".", "%2E") or "%"
    if len(encoded := name.encode()) > _LONGEST_NAME_BYTES:
        name = f"{name[:32]}-{hashlib.sha256(encoded).hexdigest()[:16]}"
    return name

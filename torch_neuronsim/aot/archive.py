"""The envelope of everything that is saved: a version, a checksum, JSON, and raw bytes.

docs/saved-models.md gives the layout.
"""

import contextlib
import hashlib
import json
import math
import struct
from collections.abc import Iterator
from typing import Any

import torch

MAGIC = b"\x89NEURONSIM\r\n"
VERSION = 2

# The magic, the version, the length of the whole and of the JSON, and the SHA-256 of all that follows.
_HEADER = struct.Struct("<12sIQQ32s")
_NAMED = {
    str(item): item
    for item in vars(torch).values()
    if isinstance(item, torch.dtype | torch.layout | torch.memory_format)
}


class FormatError(ValueError):
    """A saved file is not ours, is damaged, or is newer than this release."""


def pack(kind: str, content: Any) -> bytes:
    """`content` is made of Python's plain values, bytes, tensors, and PyTorch's dtypes and the like."""
    writer = _Writer()
    text = json.dumps({"kind": kind, "content": writer.encode(content)}, separators=(",", ":")).encode()
    digest = hashlib.sha256(text)
    for blob in writer.blobs:
        digest.update(blob)
    length = _HEADER.size + len(text) + writer.length
    return b"".join([_HEADER.pack(MAGIC, VERSION, length, len(text), digest.digest()), text, *writer.blobs])


@contextlib.contextmanager
def unpacked(data: bytes, kind: str, name: str) -> Iterator[Any]:
    """The content. Whatever goes wrong in the block, as it makes sense of that, is blamed on the file."""
    text, blobs = _verified(data, name)
    try:
        document = json.loads(text)
        if document["kind"] != kind:
            raise ValueError(f"it holds a {document['kind']!r}, not a {kind!r}")
        yield _decode(document["content"], blobs)
    except Exception as error:
        why = str(error) if isinstance(error, ValueError) else repr(error)
        raise FormatError(f"{name} cannot be loaded: {why.rstrip('.')}.") from error


def _verified(data: bytes, name: str) -> tuple[bytes, memoryview]:
    if not MAGIC.startswith(data[: len(MAGIC)]):
        raise FormatError(f"{name} was not saved by torch-neuronsim. Trace the model again here.")
    if len(data) < _HEADER.size:
        raise FormatError(f"{name} is truncated: it has {len(data)} bytes. Copy or save it again.")
    _, version, length, text_length, digest = _HEADER.unpack_from(data)
    if version > VERSION:
        raise FormatError(
            f"{name} has format version {version}, which is newer than this release's {VERSION}. "
            "Upgrade torch-neuronsim."
        )
    if len(data) < length:
        raise FormatError(
            f"{name} is truncated: it has {len(data)} of {length} bytes. Copy or save it again."
        )
    body = memoryview(data)[_HEADER.size :]
    if (
        version < 1
        or len(data) > length
        or text_length > len(body)
        or hashlib.sha256(body).digest() != digest
    ):
        raise FormatError(f"{name} was altered or damaged: its checksum is wrong. Copy or save it again.")
    return bytes(body[:text_length]), body[text_length:]


class _Writer:
    """What JSON lacks becomes an object whose one key names its type. Equal bytes are stored once."""

    def __init__(self) -> None:
        self.blobs: dict[bytes, int] = {}
        self.length = 0

    def encode(self, item: Any) -> Any:
        match item:
            case float() if not math.isfinite(item):
                return {"float": str(item)}
            case None | int() | float() | str():
                return item
            case list():
                return [self.encode(each) for each in item]
            case tuple():
                return {"tuple": self.encode(list(item))}
            case dict():
                return {"dict": [self.encode(list(pair)) for pair in item.items()]}
            case complex():
                return {"complex": self.encode([item.real, item.imag])}
            case bytes():
                return {"bytes": self._store(item)}
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"torch": str(item)}
            case torch.device():
                return {"device": item.type}
            case torch.Tensor():
                flat = torch.empty(item.shape, dtype=item.dtype, device="cpu").copy_(item.detach()).view(-1)
                place = self._store(flat.view(torch.uint8).numpy().tobytes() if len(flat) else b"")
                return {"tensor": [str(item.dtype), list(item.shape), *place]}
        raise TypeError(f"A {type(item).__name__} cannot be saved with a model.")

    def _store(self, blob: bytes) -> list[int]:
        if blob not in self.blobs:
            self.blobs[blob] = self.length
            self.length += len(blob)
        return [self.blobs[blob], len(blob)]


def _decode(item: Any, blobs: memoryview) -> Any:
    match item:
        case list():
            return [_decode(each, blobs) for each in item]
        case {"float": str(text)}:
            return float(text)
        case {"tuple": list(items)}:
            return tuple(_decode(items, blobs))
        case {"dict": list(pairs)}:
            return dict(_decode(pairs, blobs))
        case {"complex": list(parts)}:
            return complex(*_decode(parts, blobs))
        case {"bytes": [int(start), int(length)]}:
            return bytes(blobs[start : start + length])
        case {"torch": str(name)}:
            return _NAMED[name]
        case {"device": str(name)}:
            return torch.device(name)
        case {"tensor": [str(name), list(shape), int(start), int(length)]}:
            dtype: Any = _NAMED[name]
            if not length:
                return torch.empty(0, dtype=dtype, device="cpu").view(shape)
            return torch.frombuffer(bytearray(blobs[start : start + length]), dtype=dtype).view(shape)
        case dict():
            raise ValueError(f"it holds a value of the unknown type {list(item)}")
    return item

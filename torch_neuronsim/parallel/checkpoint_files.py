"""A rank's checkpoint on disk: what torch.save writes, with a version and a checksum as the archive's comment."""

import argparse
import hashlib
import io
import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._torch import tree_map_only
from ..files import read_bytes, write_atomically

VERSION = 1

_SEAL = re.compile(rb"neuronsim-checkpoint (\d+) (\w{64})\Z")
_INDEX = "neuronsim.tensor_files"
_TENSOR_FILE = re.compile(r"tensor_[0-9a-f]{32}\.pt")
_PLAIN_CLASSES: list[Any] = [argparse.Namespace]
_ALLOW = "Keep to tensors and plain containers, or trust a class with torch.serialization.add_safe_globals."


def write(path: Path, checkpoint: Any, tensors_apart: bool) -> None:
    """Tensor files are named by content and written first, so replacing the index commits the whole."""
    folder, names = _tensor_folder(path), []

    def put_aside(tensor: Tensor) -> Tensor:
        content = _sealed(tensor.clone())
        names.append(f"tensor_{hashlib.sha256(content).hexdigest()[:32]}.pt")
        write_atomically(folder / names[-1], content)
        return torch.empty(0)

    (folder if tensors_apart else path.parent).mkdir(parents=True, exist_ok=True)
    if tensors_apart:
        checkpoint = {"outline": tree_map_only(Tensor, put_aside, checkpoint), _INDEX: names}
    content = _sealed(checkpoint)
    with torch.serialization.safe_globals(_untrusted_plain_classes()):
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content)):
            warnings.warn(
                f"{path} holds {', '.join(unsafe)}, which load() will refuse. {_ALLOW}", stacklevel=4
            )
    write_atomically(path, content)
    for stale in {file.name for file in folder.glob("*.pt")} - set(names):
        if _TENSOR_FILE.fullmatch(stale):
            (folder / stale).unlink(missing_ok=True)


def read(path: Path, tensors_apart: bool) -> Any:
    checkpoint = _opened(path)
    if not (isinstance(checkpoint, dict) and _INDEX in checkpoint):
        return checkpoint
    if not tensors_apart:
        raise RuntimeError(f"{path} was saved with save_xser=True; pass load_xser=True")
    if not all(_TENSOR_FILE.fullmatch(name) for name in checkpoint[_INDEX]):
        raise RuntimeError(f"{path} is damaged: it names files that are not its tensors")
    tensors = (_opened(_tensor_folder(path) / name) for name in checkpoint[_INDEX])
    return tree_map_only(Tensor, lambda _: next(tensors), checkpoint["outline"])


def _tensor_folder(path: Path) -> Path:
    return path.with_name(f"{path.name}.tensors")


def _untrusted_plain_classes() -> list[Any]:
    """Leaving `safe_globals` forgets all that it was given, even what the user had trusted before."""
    return [each for each in _PLAIN_CLASSES if each not in torch.serialization.get_safe_globals()]


def _sealed(value: Any) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    # A zip archive ends with the length of its comment, in two bytes.
    body = buffer.getbuffer()[:-2]
    seal = f"neuronsim-checkpoint {VERSION} {hashlib.sha256(body).hexdigest()}".encode()
    return b"".join([body, len(seal).to_bytes(2, "little"), seal])


def _opened(path: Path) -> Any:
    """Also opens what torch.save alone wrote, which has no seal to check."""
    content = read_bytes(path)
    if seal := _SEAL.search(content[-128:]):
        if int(seal[1]) > VERSION:
            raise RuntimeError(
                f"{path} has format {int(seal[1])}, newer than {VERSION}; upgrade torch-neuronsim"
            )
        if hashlib.sha256(memoryview(content)[: -len(seal[0]) - 2]).hexdigest().encode() != seal[2]:
            raise RuntimeError(
                f"{path} is damaged: its checksum does not match. Restore it, or save it again."
            )
    try:
        with torch.serialization.safe_globals(_untrusted_plain_classes()):
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise RuntimeError(f"{path} is no checkpoint, or needs code to be run to load. {_ALLOW}") from error
    except Exception as error:
        raise RuntimeError(
            f"{path} is cut short, or is no checkpoint. Restore it, or save it again."
        ) from error

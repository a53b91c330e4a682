"""What every kind of checkpoint has in common: where it goes, which state it holds, and ranks that fail as one."""

import copy
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..distributed import processes
from ..machine.errors import RankError


def local_path(path: str | os.PathLike[str]) -> Path:
    """AWS also takes `s3://`, of which Path would make a folder named "s3:"."""
    if "://" in os.fspath(path):
        raise ValueError(
            f"Checkpoints are local files, and {path} is a URL. Pass a folder that all ranks share."
        )
    return Path(path).expanduser()


def state_of(subject: Any) -> Any:
    """The state dict of a model, an optimizer or a scheduler. A pipeline's covers this rank's stages."""
    return (getattr(subject, "local_state_dict", None) or subject.state_dict)()


def load_into(subject: Any, state: Mapping[str, Any], strict: bool) -> None:
    """A model that the state does not fit is left as it was."""
    if not isinstance(subject, nn.Module):
        subject.load_state_dict(state)
        return
    before = copy.deepcopy(state_of(subject))
    try:
        subject.load_state_dict(state, strict=strict)
    except BaseException:
        subject.load_state_dict(before)
        raise


def together(what: str, action: Callable[[], None]) -> None:
    """Every rank acts and then waits for the others. If one fails, all raise."""
    failed = torch.tensor(True)
    try:
        action()
        failed = torch.tensor(False)
    finally:
        outcomes = processes.gather_from_all(what, failed) if processes.are_joined() else []
    if culprits := [rank for rank, outcome in enumerate(outcomes) if outcome]:
        raise RankError(f"Ranks {culprits} failed at {what}; their output has the cause.")

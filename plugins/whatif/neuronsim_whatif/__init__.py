"""Imagined chips as targets: those in `chips/`, and the TOML files that NEURONSIM_CHIPS lists."""

import os
from pathlib import Path

from torch_neuronsim import Target, hookimpl, load_target


@hookimpl
def neuronsim_targets() -> list[Target]:
    listed = filter(None, os.environ.get("NEURONSIM_CHIPS", "").split(os.pathsep))
    shipped = sorted(Path(__file__).with_name("chips").glob("*.toml"))
    return [*map(load_target, shipped), *map(load_target, listed)]

"""Reads a chip from a TOML file: a `base` chip, and the fields of `Target` in which it differs."""

import dataclasses
import math
import os
import tomllib
from pathlib import Path
from typing import Any

from .errors import OptionError, suggest
from .files import read_text
from .machine.targets import TARGETS, Target

_LARGEST_FILE = 1 << 16
# A generation stands for a set of instructions, an option sets the cores, and an imagined chip has no measurements.
_FIXED = ("name", "generation", "cores", "calibrated")
# The simulator holds all of SBUF in the host's memory, and the tile routines need room for a few tiles.
_SBUF_PARTITION_BYTES = range(32 << 10, (4 << 20) + 1)


def load_target(path: str | os.PathLike[str]) -> Target:
    """The chip in a file. It is called as the file is, unless that gives a `name`."""
    text = read_text(path, _LARGEST_FILE)
    try:
        return _chip(tomllib.loads(text), Path(path).stem)
    except ValueError as error:
        hint = "This is not valid TOML: " * isinstance(error, tomllib.TOMLDecodeError)
        raise OptionError(f"{os.fspath(path)}: {hint}{error}") from None


def _chip(table: dict[str, Any], stem: str) -> Target:
    bases = {target.name: target for target in TARGETS}
    name, base_name, factors = table.pop("name", stem), table.pop("base", None), table.pop("scale", {})
    if not isinstance(base_name, str) or base_name not in bases:
        found = "missing" if base_name is None else repr(base_name)
        raise OptionError(
            f'`base` is {found}; start with a line such as base = "trn2". {suggest(base_name, bases)}'
        )
    if not isinstance(name, str) or not name or name in bases:
        raise OptionError(f'The chip cannot be called {name!r}; add a line such as name = "my-chip".')
    if not isinstance(factors, dict):
        raise OptionError("`scale` must be a table: a line [scale], then lines such as tensor_ghz = 2.")
    base = bases[base_name]
    figures = {key: value for key, value in dataclasses.asdict(base).items() if key not in _FIXED}
    for key in (*table, *factors):
        if key not in figures:
            raise OptionError(f"{key!r} is no figure that can be changed. {suggest(key, figures)}")
        if key in table and key in factors:
            raise OptionError(f"{key} is both set and scaled; keep one of the two.")
    changes = {key: _checked(key, value, type(figures[key])) for key, value in table.items()}
    for key, factor in factors.items():
        scaled = _checked(f"scale.{key}", factor, float) * _checked(key, figures[key], float)
        changes[key] = _checked(
            key, round(scaled) if isinstance(figures[key], int) else scaled, type(figures[key])
        )
    chip = dataclasses.replace(base, name=name, calibrated=False, **changes)
    if chip.sbuf_partition_bytes not in _SBUF_PARTITION_BYTES:
        raise OptionError(
            f"sbuf_partition_bytes is {chip.sbuf_partition_bytes}; give {_SBUF_PARTITION_BYTES[0]} to "
            f"{_SBUF_PARTITION_BYTES[-1]}. It counts one partition of the 128."
        )
    return chip


def _checked(key: str, value: Any, kind: type) -> Any:
    if kind not in (int, float):
        if not isinstance(value, kind):
            raise OptionError(f"{key} is {value!r}; give a {kind.__name__}.")
        return value
    if type(value) not in (int, float) or not math.isfinite(value):
        raise OptionError(f"{key} is {value!r}; give a finite number, without quotes or a unit.")
    # A delay may vanish. Sizes and rates, which others are divided by, may not.
    may_be_zero = key.endswith(("_ns", "_cycles")) and "_per_" not in key
    if value < 0 or (value == 0 and not may_be_zero):
        raise OptionError(f"{key} is {value!r}; give a number above 0.")
    if kind is int and value != int(value):
        raise OptionError(f"{key} is {value!r}; give a whole number.")
    return kind(value)

"""`neuronsim diff`: what changed between two profiles, and whether that is within budget."""

import argparse
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..errors import ProfileError, suggest
from ..files import read_text
from ..reports.formats import duration, figure
from ..reports.profile import Profile
from ..reports.summary_text import host_ops_notice
from ..reports.tables import table
from . import console, flags

Figures = dict[str, float]

_LARGEST_SUMMARY = 1 << 20
_MODULES_SHOWN = 8
# The units that a limit may have, by the word in the figure's name that gives its own.
_UNITS = {
    "s": {"s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9},
    "bytes": {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "KB": 1e3, "MB": 1e6, "GB": 1e9},
}


class _Budget(NamedTuple):
    """How much worse a figure may get, in percent, or else the worst value that it may have."""

    figure: str
    amount: float
    unit: str

    def violation(self, old: Figures, new: Figures, uncounted: Iterable[str]) -> str | None:
        """Why the budget is broken, if it is. `uncounted` are the host ops that could account for a pass."""
        shared = old.keys() & new.keys()
        name = next(
            (x for x in (self.figure, f"{self.figure}_s", f"{self.figure}_bytes") if x in shared), None
        )
        if name is None:
            raise ValueError(f"The profiles have no figure {self.figure!r}. {suggest(self.figure, shared)}")
        # A rate is the one kind of figure that is better when it is higher.
        worse = -1 if name.endswith("_per_s") else 1
        units = (
            {"": 1.0, **_UNITS.get(name.partition(".")[0].rpartition("_")[2], {})} if worse > 0 else {"": 1}
        )
        if self.unit != "%" and self.unit not in units:
            raise ValueError(f"{name} cannot be in {self.unit!r}. {suggest(self.unit, {'%', *units} - {''})}")
        limit = (
            old[name] * (1 + worse * self.amount / 100)
            if self.unit == "%"
            else self.amount * units[self.unit]
        )
        if not (worse * (new[name] - limit) <= 0 or math.isclose(new[name], limit)):
            return f"{name} is {_format(name, new[name])}, and its budget is {_format(name, limit)}."
        if name != "host_ops" and (ops := ", ".join(uncounted)):
            remedy = "" if self.unit == "%" else " To accept that, add a budget for host_ops."
            return f"{name} leaves out ops that ran on the host: {ops}.{remedy}"
        return None


def register(subcommands: flags.Subcommands) -> None:
    parser = flags.add_command(subcommands, "diff", "compare two saved profiles, with budgets for CI", _diff)
    parser.epilog = "The exit code is 1 if a budget is broken. Ceasing to fit, or a new host op, breaks any."
    parser.add_argument("old", metavar="OLD", help="a file from --save, or the output of --json")
    parser.add_argument("new", metavar="NEW")
    parser.add_argument(
        "--budget",
        action="append",
        default=[],
        type=_budget,
        metavar="FIGURE=LIMIT",
        help="such as latency=5%% (over OLD), peak_hbm=12GiB or host_ops=0; may be repeated",
    )
    flags.add_formats(parser, "json")


def _budget(text: str) -> _Budget:
    parts = re.fullmatch(r"([\w.]+)=\+?(\d*\.?\d+(?:e[-+]?\d+)?) ?([^\d.,]*)", text)
    if not parts:
        raise argparse.ArgumentTypeError(f"write FIGURE=LIMIT, as in latency=5% or latency=2ms, not {text!r}")
    return _Budget(parts[1], float(parts[2]), parts[3])


def _diff(arguments: argparse.Namespace) -> int:
    (before, old_modules), (after, new_modules) = _read(arguments.old), _read(arguments.new)
    old, new = dict(_figures(before)), dict(_figures(after))
    violations = list(_violations(arguments.budget, before, after))
    figures = {name: (old[name], new[name]) for name in old if name in new and old[name] != new[name]}
    times = {name: (old_modules.get(name, 0), new_modules.get(name, 0)) for name in old_modules | new_modules}
    moved = [each for each in times.items() if each[1][0] != each[1][1] and old_modules and new_modules]
    modules = dict(sorted(moved, key=lambda each: -abs(each[1][1] - each[1][0])))
    if arguments.format == "json":
        console.print_json(
            {"old": before, "new": after, "module_time_s": modules, "broken_budgets": violations}
        )
    else:
        facts = {key: (before.get(key), after.get(key)) for key in ("target", "fits", "bound_by")}
        if host_ops := {**before.get("host_ops", {}), **after.get("host_ops", {})}:
            print(host_ops_notice(host_ops), end="\n\n")
        print(_as_text(facts, figures, modules))
        if arguments.budget:
            print(
                "",
                *(f"Over budget: {text}" for text in violations) if violations else ["Within budget."],
                sep="\n",
            )
    return 1 if violations else 0


def _violations(budgets: list[_Budget], before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    old, new = dict(_figures(before)), dict(_figures(after))
    on_host = Counter[str](after.get("host_ops"))
    added = on_host - Counter(before.get("host_ops"))
    is_accepted = any(each.figure == "host_ops" for each in budgets)
    for each in budgets:
        # A percentage compares like with like if both leave out the same work. A limit needs all of it.
        if text := each.violation(old, new, added if each.unit == "%" else () if is_accepted else on_host):
            yield text
    if budgets and before.get("kernels") and after.get("kernels") == 0:
        yield "Nothing runs on the device any more."
    elif budgets and before["fits"] and not after["fits"]:
        yield "The model no longer fits."


def _read(path: str) -> tuple[dict[str, Any], Figures]:
    """A file's summary and, if it is a whole profile, the time of each module."""
    try:
        profile = Profile.load(path)
    except ProfileError as error:
        try:
            summary = json.loads(read_text(path, _LARGEST_SUMMARY))
            if {"latency_s", "fits"} <= summary.keys():
                return summary, {}
        except (ValueError, AttributeError):
            pass
        raise error
    return profile.summary(), {row["name"]: row["device_time_s"] for row in profile.by("module_pattern")}


def _figures(summary: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in summary.items():
        if name == "host_ops":
            yield name, sum(value.values())
        elif isinstance(value, Mapping):
            yield from _figures(value, f"{prefix}{name}.")
        elif type(value) in (int, float):
            yield f"{prefix}{name}", value


def _format(name: str, value: float) -> str:
    return figure(name.partition(".")[0], value)[1]


def _change(old: float, new: float) -> str:
    return f"{new / old - 1:+.1%}" if old else "new"


def _as_text(facts: Mapping[str, Any], figures: Mapping[str, Any], modules: Mapping[str, Any]) -> str:
    rows: list[tuple[Any, ...]] = [(name, old, new, "") for name, (old, new) in facts.items() if old != new]
    rows += [(name, *(_format(name, x) for x in pair), _change(*pair)) for name, pair in figures.items()]
    tables = [table(("figure", "old", "new", "change"), rows, left=("figure",))] if rows else []
    if rows := [(name, *map(duration, pair), _change(*pair)) for name, pair in modules.items()]:
        tables.append(table(("module", "old", "new", "change"), rows[:_MODULES_SHOWN], left=("module",)))
    return "\n\n".join(tables) or "The profiles have the same figures."

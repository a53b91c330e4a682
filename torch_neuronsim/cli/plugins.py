"""`neuronsim plugins`: the state of each plugin, and what it supplies."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from ..errors import PluginError
from ..reports.tables import table
from . import console, flags

if TYPE_CHECKING:
    from ..extensions.contributions import Contributions


def add_to(subcommands: Any) -> None:
    parser = flags.add_command(subcommands, "plugins", "list the plugins, and what each supplies", _plugins)
    flags.add_formats(parser, "json")


def _plugins(arguments: argparse.Namespace) -> None:
    from ..extensions import discovery
    from ..extensions.contributions import collect_contributions, new_manager

    ambient, rows = discovery.from_environment(), []
    entries = {entry.name: entry for entry in discovery.installed()}
    # Every plugin is loaded by itself, so that a broken one is listed and hides no other.
    builtin, idle = discovery.select(discovery.Request(disable=tuple(entries)), discovery.Request())
    for plugin in builtin:
        rows.append(
            {
                "name": plugin.name,
                "state": "built in",
                "supplies": _supplied(collect_contributions(plugin, new_manager())),
            }
        )
    for name, load in idle.items():
        try:
            answers = collect_contributions(load(), new_manager())
            waits = answers.plugin.is_opt_in and name not in ambient.plugins
            state = "disabled" if name in ambient.disable else "opt-in" if waits else "on"
            rows.append({"name": name, "state": state, "supplies": _supplied(answers)})
        except PluginError as error:
            rows.append({"name": name, "state": "broken", "supplies": str(error).splitlines()[0]})
    if arguments.format == "json":
        console.print_json(rows)
    else:
        header = "plugin", "state", "supplies"
        print(table(header, (list(row.values()) for row in rows), left=header))


def _supplied(answers: Contributions) -> str:
    named = {"targets": list(answers.targets), "passes": [each.name for each in answers.passes]}
    counted = {"lowerings": answers.lowerings, "decompositions": answers.decompositions}
    parts = [f"{noun}: {', '.join(names)}" for noun, names in named.items() if names]
    return "; ".join(parts + [f"{noun}: {len(items)}" for noun, items in counted.items() if items])

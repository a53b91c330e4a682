"""`neuronsim plugins`: the state of each plugin, and what it supplies."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from ..errors import PluginError
from ..reports.tables import table
from . import console, flags

if TYPE_CHECKING:
    from ..extensions.contributions import Contributions


def register(subcommands: flags.Subcommands) -> None:
    parser = flags.add_command(subcommands, "plugins", "list the plugins, and what each supplies", _plugins)
    flags.add_formats(parser, "json")


def _plugins(arguments: argparse.Namespace) -> None:
    from ..extensions import discovery
    from ..extensions.contributions import collect_contributions, new_manager

    environment, rows = discovery.from_environment(), []
    entries = {entry.name: entry for entry in discovery.installed()}
    # Every plugin is loaded by itself, so that a broken one is listed and hides no other.
    builtin, external = discovery.select(discovery.Request(disable=tuple(entries)), discovery.Request())
    for plugin in builtin:
        rows.append(
            {
                "name": plugin.name,
                "state": "built in",
                "supplies": _describe(collect_contributions(plugin, new_manager())),
            }
        )
    for name, load in external.items():
        try:
            contributions = collect_contributions(load(), new_manager())
            is_unrequested = contributions.plugin.is_opt_in and name not in environment.plugins
            state = "disabled" if name in environment.disable else "opt-in" if is_unrequested else "on"
            rows.append({"name": name, "state": state, "supplies": _describe(contributions)})
        except PluginError as error:
            rows.append({"name": name, "state": "broken", "supplies": str(error).splitlines()[0]})
    if arguments.format == "json":
        console.print_json(rows)
    else:
        header = "plugin", "state", "supplies"
        print(table(header, (list(row.values()) for row in rows), left=header))


def _describe(contributions: Contributions) -> str:
    named = {"targets": list(contributions.targets), "passes": [each.name for each in contributions.passes]}
    counted = {"lowerings": contributions.lowerings, "decompositions": contributions.decompositions}
    parts = [f"{noun}: {', '.join(names)}" for noun, names in named.items() if names]
    return "; ".join(parts + [f"{noun}: {len(items)}" for noun, items in counted.items() if items])

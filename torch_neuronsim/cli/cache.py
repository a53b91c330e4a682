"""`neuronsim cache`: where the compile cache is, and how full."""

import argparse

from ..cache.store import Store
from ..options import Options
from ..reports.formats import size
from . import console, flags


def register(subcommands: flags.Subcommands) -> None:
    parser = flags.add_command(subcommands, "cache", "show or clear the compile cache", _cache)
    help_text = "clear deletes the entries, and no other file in the folder"
    parser.add_argument("action", nargs="?", choices=("info", "clear"), default="info", help=help_text)
    flags.add_formats(parser, "json")


def _cache(arguments: argparse.Namespace) -> None:
    store = Store.from_environment(Options.parse().cache_dir)
    if arguments.action == "clear":
        store.clear()
    entries, nbytes = store.usage()
    if arguments.format == "json":
        console.print_json(
            {
                "folder": str(store.root),
                "entries": entries,
                "bytes": nbytes,
                "cap_bytes": int(store.cap_bytes),
            }
        )
    else:
        print(
            f"{store.root} holds {entries:,} entries in {size(nbytes)}, and may take {size(store.cap_bytes)}."
        )

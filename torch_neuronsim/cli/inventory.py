"""`neuronsim ls`, `plugins` and `ops`: the chips, the plugins and the operators that there are."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from ..errors import PluginError, suggest
from ..machine.targets import DMA_ENGINES, PARTITIONS, TARGETS, Target
from ..reports.formats import size
from ..reports.tables import table
from . import console, flags

if TYPE_CHECKING:
    from ..plugins import Toolchain
    from ..plugins.answers import Answers

_TORUS_SIDE = 4


def add_to(subcommands: Any) -> None:
    parser = flags.add_command(subcommands, "ls", "list a simulated instance's devices, and the targets", _ls)
    flags.add_settings(parser, "target", "lnc")
    flags.add_formats(parser, "json")
    parser.add_argument(
        "-j", "--json-output", dest="format", action="store_const", const="json", help="as --json"
    )

    parser = flags.add_command(subcommands, "plugins", "list the plugins, and what each supplies", _plugins)
    flags.add_formats(parser, "json")

    parser = flags.add_command(
        subcommands, "ops", "list the ops that run on the device, or look some up", _ops
    )
    parser.add_argument("names", nargs="*", metavar="OP", help="such as gelu or aten::sort")
    flags.add_formats(parser, "json")


def _ls(arguments: argparse.Namespace) -> None:
    toolchain = flags.toolchain_of(flags.options_of(arguments))
    target, devices = toolchain.target, _devices(toolchain.target)
    if arguments.format == "json":
        console.print_json(devices)
        return
    print(f"instance-type: {target.name} (simulated)\nlogical-neuroncore-config: {target.cores}\n")
    header = "NEURON DEVICE", "NEURON CORES", "NEURON MEMORY", "CONNECTED DEVICES"
    rows = [
        (each["neuron_device"], each["nc_count"], size(each["memory_size"]), str(each["connected_to"])[1:-1])
        for each in devices
    ]
    print(table(header, rows, left=header[3:]), end="\n\n")
    chips = [*TARGETS, *(chip for each in toolchain.vendors for chip in each.targets.values())]
    columns = "TARGET", "HBM A CORE", "SBUF", "TENSOR ENGINE", "DMA", "TIMING"
    print(table(columns, map(_figures_of, chips), left=("TARGET", "TIMING")))


def _devices(target: Target) -> list[dict[str, Any]]:
    """The chips of the largest instance, with the keys of `neuron-ls --json-output`."""
    cores = 2 if target.generation < 3 else 8
    count = max(1, target.instance_cores // cores)
    return [
        {
            "neuron_device": number,
            "bdf": None,
            "connected_to": sorted(_linked(target, number, count) - {number}),
            "nc_count": cores // target.cores,
            "logical_neuroncore_config": target.cores,
            "memory_size": cores * target.hbm_bytes,
            "neuron_processes": [],
        }
        for number in range(count)
    ]


def _linked(target: Target, number: int, count: int) -> set[int]:
    """trn3 has a switch, trn1 and trn2 a torus, and inf2 a ring."""
    if target.generation > 3:
        return set(range(count))
    side = _TORUS_SIDE if count == _TORUS_SIDE**2 else count
    along = {number - number % side + (number + step) % side for step in (-1, 1)}
    return along | {(number + step) % count for step in (-side, side)}


def _figures_of(chip: Target) -> tuple[str, ...]:
    return (
        chip.name,
        size(chip.hbm_bytes),
        size(PARTITIONS * chip.sbuf_partition_bytes),
        f"{chip.tensor_ghz:g} GHz",
        f"{DMA_ENGINES * chip.dma_engine_bytes_per_ns:.0f} GB/s",
        "calibrated" if chip.calibrated else "uncalibrated",
    )


def _plugins(arguments: argparse.Namespace) -> None:
    from ..plugins import discovery
    from ..plugins.answers import ask, new_manager

    ambient, rows = discovery.from_environment(), []
    entries = {entry.name: entry for entry in discovery.installed()}
    # Every plugin is loaded by itself, so that a broken one is listed and hides no other.
    builtin, idle = discovery.select(discovery.Request(disable=tuple(entries)), discovery.Request())
    for plugin in builtin:
        rows.append(
            {"name": plugin.name, "state": "built in", "supplies": _supplied(ask(plugin, new_manager()))}
        )
    for name, load in idle.items():
        try:
            answers = ask(load(), new_manager())
            waits = getattr(answers.plugin.hooks, "NEURONSIM_OPT_IN", False) and name not in ambient.plugins
            state = "disabled" if name in ambient.disable else "opt-in" if waits else "on"
            rows.append({"name": name, "state": state, "supplies": _supplied(answers)})
        except PluginError as error:
            rows.append({"name": name, "state": "broken", "supplies": str(error).splitlines()[0]})
    if arguments.format == "json":
        console.print_json(rows)
    else:
        header = "plugin", "state", "supplies"
        print(table(header, (list(row.values()) for row in rows), left=header))


def _supplied(answers: Answers) -> str:
    named = {"targets": list(answers.targets), "passes": [each.name for each in answers.passes]}
    counted = {"lowerings": answers.lowerings, "decompositions": answers.decompositions}
    parts = [f"{noun}: {', '.join(names)}" for noun, names in named.items() if names]
    return "; ".join(parts + [f"{noun}: {len(items)}" for noun, items in counted.items() if items])


def _ops(arguments: argparse.Namespace) -> None:
    toolchain = flags.toolchain_of({})
    tabled = {op.overloadpacket for op in (*toolchain.lowerings, *toolchain.decompositions)}
    packets = list(map(_packet, arguments.names)) or sorted(tabled, key=str)
    ways = {str(packet): _ways(packet, toolchain) for packet in packets}
    if arguments.format == "json":
        console.print_json(ways)
    else:
        print(table(("op", "runs as"), ways.items(), left=("op", "runs as")))


def _packet(name: str) -> Any:
    import torch

    parts = name.removeprefix("torch.").removeprefix("ops.").replace("::", ".").split(".")
    namespace, op = parts[:2] if parts[0] in dir(torch.ops) and len(parts) > 1 else ("aten", parts[-1])
    if not hasattr(found := getattr(getattr(torch.ops, namespace), op, None), "overloads"):
        raise ValueError(f"PyTorch has no op {name!r}. {suggest(op, dir(getattr(torch.ops, namespace)))}")
    return found


def _ways(packet: Any, toolchain: Toolchain) -> str:
    """What becomes of the overloads that have a rule, or else of them all."""
    from .._torch import is_composite, schema
    from .._torch.operators import tensor_overloads

    ops = tensor_overloads(packet)
    ways = {
        f"{toolchain.lowerings[op].kind.name.lower()} lowering" for op in ops if op in toolchain.lowerings
    }
    ways |= {"decomposition" for op in ops if op in toolchain.tracing_decompositions}
    ways |= {"a view" for op in ops if op.is_view and not is_composite(op)}
    if ways:
        return " or ".join(sorted(ways))
    is_rewritten = all(schema(op).is_mutable for op in ops) or any(map(is_composite, ops))
    return "other ops, which PyTorch chooses; `neuronsim explain` shows them" if is_rewritten else "a host op"

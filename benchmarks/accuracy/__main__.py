"""Predictions against what was measured on real chips. Usage: python benchmarks/accuracy [--plot FILE] [ID ...]"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path
from statistics import mean

import collective_rows
import instruction_rows
import kernel_rows
import llm_rows
import model_rows
import training_rows

from torch_neuronsim.machine.targets import TARGETS

UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "fraction": 1}
GROUPS = {"collective": "collectives", "training": "training"}
REBUILT = instruction_rows.ROWS | kernel_rows.ROWS | collective_rows.ROWS | training_rows.ROWS


def predict(row):
    """The row's group, and the prediction in the row's unit."""
    if row["kind"] == "llm":
        return "language models", llm_rows.seconds(row["id"]) / UNITS[row["unit"]]
    if row["kind"] != "model":
        (target,) = (each for each in TARGETS if each.name == row["target"])
        predicted = REBUILT[row["id"]](target) / UNITS[row["unit"]]
        return GROUPS.get(row["kind"], "instructions and kernels"), predicted
    name, _, batch = row["id"].partition("-")[2].rpartition("-b")
    summary = model_rows.summary(name, int(batch), row["target"])
    time = summary["latency_s" if row["host_overhead"] == "true" else "device_time_s"]
    return "models, held out" if name in model_rows.HELD_OUT else "models", time / UNITS[row["unit"]]


def plot(groups, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6, 6), layout="constrained")
    ends = [1e-7, 2]
    axes.fill_between(
        ends, [0.6 * x for x in ends], [1.5 * x for x in ends], color="0.92", label="0.6 to 1.5 times"
    )
    for (group, points), marker in zip(groups.items(), "o^sxDv", strict=False):
        timed = [(m * UNITS[unit], p * UNITS[unit]) for m, p, unit in points if unit != "fraction"]
        axes.scatter(*zip(*timed, strict=True), s=18, marker=marker, label=group)
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, xlabel="measured (s)", ylabel="predicted (s)")
    axes.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the rows whose id or kind contains one of these")
    parser.add_argument("--plot", help="write predicted against measured to this image; needs matplotlib")
    arguments = parser.parse_args()
    groups = defaultdict(list)
    with Path(__file__).with_name("measured.csv").open() as file:
        rows = [
            row
            for row in csv.DictReader(file)
            if any(x in row["id"] + row["kind"] for x in arguments.only or [""])
        ]
    for row in rows:
        if row["id"] in kernel_rows.LEFT_OUT:
            print(f"{row['id']:40} left out: {kernel_rows.LEFT_OUT[row['id']]}")
            continue
        (group, predicted), measured = predict(row), float(row["value"])
        groups[group].append((measured, predicted, row["unit"]))
        print(
            f"{row['id']:40} {measured:10.4g} {predicted:10.4g} {row['unit']:9} {predicted / measured:5.2f}",
            flush=True,
        )
    for group, points in groups.items():
        ratios = [predicted / measured for measured, predicted, _ in points]
        error = mean(abs(ratio - 1) for ratio in ratios)
        print(
            f"{group}: {len(ratios)} rows, mean error {error:.1%}, from {min(ratios):.2f} to {max(ratios):.2f} times"
        )
    if arguments.plot:
        plot(groups, arguments.plot)


main()

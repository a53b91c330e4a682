"""Splits and pads the inputs of a captured graph, and checks that this keeps its results.

Zeros from a warm-up would hide a fault, so each check also tries random values. It returns whether those were
varied enough to hold for later calls.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from .. import _torch
from .._torch import capturing
from ..runtime.buckets import first_difference, named_outputs, pad, reference_run, unpad
from . import listing
from .aliasing import shares_storage
from .captured import Captured

Tensors = Sequence[torch.Tensor]
Named = Mapping[str, torch.Tensor]


def with_resized(captured: Captured, trace_again: Callable[[], Captured]) -> Captured:
    """Adds a trace for other sizes. A model that cannot be traced for them has no results there to differ from."""
    try:
        with capturing.quiet_shape_errors():
            resized = trace_again()
    except Exception:
        return captured
    own = {name: x for name, x in resized.constants.items() if name not in captured.constants}
    return dataclasses.replace(captured, resized=dataclasses.replace(resized, constants=own))


def run_in_pieces(
    run: Callable[[Tensors], list[torch.Tensor]], captured: Captured, inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Serve a batch of any size with a graph that was traced for one."""
    sizes = {x.shape[:1] for x in inputs}
    traced = {spec.shape[:1] for spec in captured.inputs}
    if len(sizes) != 1 or len(traced) != 1 or () in sizes | traced:
        raise ValueError(
            "Dynamic batching needs all inputs to share dimension 0. Their shapes are "
            f"{[list(x.shape) for x in inputs]}, traced as {[list(spec.shape) for spec in captured.inputs]}."
        )
    (total,), (batch,) = sizes.pop(), traced.pop()
    if reason := captured.mismatch([(batch, *x.shape[1:]) for x in inputs]):
        given = [list(x.shape) for x in inputs]
        raise ValueError(f"Dynamic batching lets only dimension 0 vary, and the inputs are {given}. {reason}")
    pieces = [
        [pad(x[start : start + batch].clone(), (batch, *x.shape[1:])) for x in inputs]
        for start in range(0, total or 1, batch)
    ]
    outputs = [_joined(parts, total, batch) for parts in zip(*map(run, pieces), strict=True)]
    for n in captured.written_inputs:
        inputs[n].detach().copy_(_joined([piece[n] for piece in pieces], total, batch))
    return outputs


def _joined(parts: Sequence[torch.Tensor], total: int, batch: int) -> torch.Tensor:
    if parts[0].dim() == 0 or len(parts[0]) % batch:
        raise ValueError(
            f"An output has shape {list(parts[0].shape)}, whose dimension 0 is not the batch of {batch}, so "
            "pieces cannot be joined. Trace with dynamic_shapes instead."
        )
    return unpad(torch.cat(list(parts)), [total * len(parts[0]) // batch])


def check_split(captured: Captured, held: Named, part: Tensors, axis: int) -> bool:
    """Refuses a model whose results for a batch are not those for its parts, of which `part` is one."""

    def refuse(reason: str) -> None:
        raise RuntimeError(
            f"The inputs cannot be split or padded along dimension {axis}: {reason}. Pass whole batches of the "
            "traced size to the model itself, or trace it with dynamic_shapes."
        )

    def in_halves(whole: Tensors) -> list[torch.Tensor] | None:
        halves = zip(*(x.chunk(2, axis) for x in whole), strict=True)
        first, second = (_results(captured, captured, held, half) for half in halves)
        if first is None or second is None:
            return None
        return [
            torch.cat(pair, axis) if pair[0].dim() else pair[0] for pair in zip(first, second, strict=True)
        ]

    if captured.state:
        refuse(f"the model would update {captured.state[0].name} for each part")
    if lines := [read.line for read in captured.reads if not read.is_per_row]:
        refuse(f"the value that the model reads at {lines[0]} would be that of a part")
    size, is_conclusive = part[0].shape[axis], False
    for other, is_varied in _probes(part) if size else ():
        whole = [torch.cat(pair, axis) for pair in zip(part, other, strict=True)]
        # Rolled by one, each row has another place and other neighbours.
        got, rolled = in_halves(whole), in_halves([x.roll(1, axis) for x in whole])
        if got is None or rolled is None:
            continue
        want = _unpadded_results(captured, held, whole)
        batched = {name: x for name, x in named_outputs(got).items() if x.dim()}
        rolled_back = [x.roll(-(x.shape[axis] // (2 * size)), axis) if x.dim() else x for x in rolled]
        for reference in filter(None, (rolled_back, want)):
            if found := first_difference(batched, named_outputs(reference)):
                refuse("the rows of {} depend on the rest of the batch ({})".format(*found))
        is_conclusive |= is_varied
    return is_conclusive


def grown_axes(captured: Captured, given: Tensors, padded: Tensors) -> tuple[tuple[int, ...], ...]:
    """The padded axes of each input. One that the model writes to cannot be padded."""
    if given and any(not shares_storage(given[n], padded[n]) for n in captured.written_inputs):
        raise RuntimeError(
            "The model writes to an input, and the bucket kernel gave it a copy. Clone that input in the model."
        )
    return tuple(
        tuple(axis for axis, (have, want) in enumerate(zip(x.shape, y.shape, strict=False)) if have < want)
        for x, y in zip(given, padded, strict=False)
    )


def check_padding(captured: Captured, held: Named, given: Tensors, padded: Tensors) -> bool:
    """Refuses a model whose results for `given` do not lie in those for `padded`, where `given` itself lies."""
    pairs = list(zip(given, padded, strict=False))
    sides = [left for left in (False, True) if all(_lies_in(x, whole, left) for x, whole in pairs)]
    # Inputs that were changed in other ways are not meant to give the same results.
    if len(given) != len(padded) or not sides:
        return False
    left_padded = sides[0]
    is_conclusive = False
    for inputs, is_varied in ((given, False), *_probes(given)):
        filled = [whole.clone() for whole in padded]
        for whole, x in zip(filled, inputs, strict=True):
            unpad(whole, x.shape, left_padded).copy_(x)
        got, want = _results(captured, captured, held, filled), _unpadded_results(captured, held, inputs)
        if got is None or want is None:
            continue
        sliced = [unpad(result, wanted.shape, left_padded) for result, wanted in zip(got, want, strict=True)]
        if found := first_difference(named_outputs(sliced), named_outputs(want)):
            sizes = ", ".join(f"{list(x.shape)} to {list(y.shape)}" for x, y in pairs if x.shape != y.shape)
            raise RuntimeError(
                f"The bucket kernel's padding of {sizes} changes {': '.join(found)}. Mask the "
                "padding out in the model, or pad the inputs yourself if that is meant."
            )
        is_conclusive |= is_varied
    return is_conclusive


def _results(graph: Captured, captured: Captured, held: Named, inputs: Tensors) -> list[torch.Tensor] | None:
    """The outputs, with a zero for any that is the next state. None if the graph does not take these inputs."""
    named = graph.constants | captured.constants | dict(held)
    with torch.autocast("cpu", enabled=False), contextlib.suppress(Exception):
        tensors = [*(named[spec.name] for spec in graph.weights + graph.state), *inputs]
        path = graph.path_for(graph.dynamic_sizes([x.shape for x in inputs]))
        writable = range(len(graph.weights), len(tensors))
        outputs, left = reference_run(listing.decode(path.graph), tensors, writable)
        state = left[writable.start : writable.start + len(graph.state)]
        # An aliased cache takes in the padding too, for the model to mask later.
        return [torch.zeros(()) if any(map(x.equal, state)) else x for x in outputs[: graph.output_count]]
    return None


def _unpadded_results(captured: Captured, held: Named, inputs: Tensors) -> list[torch.Tensor] | None:
    """The outputs at the inputs' own sizes. A graph that has no size written into it runs at any."""
    resized = captured.resized
    if resized and resized.outputs == captured.outputs and not resized.mismatch([x.shape for x in inputs]):
        return _results(resized, captured, held, inputs)
    if not captured.mismatch([x.shape for x in inputs]) or not _names_sizes(captured):
        return _results(captured, captured, held, inputs)
    return None


def _names_sizes(captured: Captured) -> bool:
    calls = (call.target for call in listing.calls(captured.graph).values())
    formals = (
        each for op in calls if isinstance(op, _torch.OpOverload) for each in _torch.schema(op).arguments
    )
    return any(each.name in ("size", "shape", "sizes", "end", "length", "split_size") for each in formals)


def _probes(inputs: Tensors) -> Iterator[tuple[list[torch.Tensor], bool]]:
    """Other inputs of the same shapes, and whether they differ at all. Integers may be indices, or have an order."""
    generator = torch.Generator().manual_seed(0)

    def drawn(x: torch.Tensor) -> torch.Tensor:
        if x.is_floating_point() or x.is_complex():
            return torch.randn(x.shape, generator=generator).to(x.dtype)
        low, high = (int(x.min()), int(x.max())) if x.numel() else (0, 0)
        return torch.randint(low, high + 1, x.shape, generator=generator).to(x.dtype)

    signed = [drawn(x) for x in inputs]
    # Negative values would turn a root or a logarithm into NaN, which shows nothing.
    positive = [y.abs() if y.is_floating_point() else x for x, y in zip(inputs, signed, strict=True)]
    for probe in (signed, positive):
        yield probe, not all(map(torch.equal, probe, inputs))


def _lies_in(x: torch.Tensor, whole: torch.Tensor, left_padded: bool) -> bool:
    corner = unpad(whole, x.shape, left_padded)
    return corner.shape == x.shape and bool(corner.isclose(x.to(whole.dtype), 0, 0, equal_nan=True).all())

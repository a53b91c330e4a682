"""Whether padding or splitting a call's inputs changes its results.

Every run here is eager's and is thrown away, so the chip's rounding raises no false alarm. Zeros from a warm-up
would hide a fault, so each check also tries random values. It returns whether those were varied enough to hold
for later calls.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from .. import _torch
from ..runtime.padding_check import difference, reference_run
from . import listing
from .captured import Captured

Tensors = Sequence[torch.Tensor]
Held = Mapping[str, torch.Tensor]


def with_resized(captured: Captured, trace_again: Callable[[], Captured]) -> Captured:
    """A model that cannot be traced for other sizes has no results there to differ from."""
    try:
        resized = trace_again()
    except Exception:
        return captured
    own = {name: x for name, x in resized.constants.items() if name not in captured.constants}
    return dataclasses.replace(captured, resized=dataclasses.replace(resized, constants=own))


def check_split(captured: Captured, held: Held, part: Tensors, axis: int) -> bool:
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
    size, is_settled = part[0].shape[axis], False
    for other, is_varied in _probes(part) if size else ():
        whole = [torch.cat(pair, axis) for pair in zip(part, other, strict=True)]
        # Turned by one, each row has another place and other neighbours.
        got, turned = in_halves(whole), in_halves([x.roll(1, axis) for x in whole])
        if got is None or turned is None:
            continue
        want = _unpadded_results(captured, held, whole)
        for number, result in enumerate(got):
            if not result.dim():
                continue
            turned_back = turned[number].roll(-(result.shape[axis] // (2 * size)), axis)
            if found := difference(result, turned_back) or (want and difference(result, want[number])):
                refuse(f"the rows of output {number} depend on the rest of the batch ({found})")
        is_settled |= is_varied
    return is_settled


def check_padding(captured: Captured, held: Held, given: Tensors, padded: Tensors) -> bool:
    """Refuses a model whose results for `given` do not lie in those for `padded`, where `given` itself lies."""
    pairs = list(zip(given, padded, strict=False))
    lies_at = (end for end in (False, True) if all(_lies_in(x, whole, end) for x, whole in pairs))
    # Inputs that were changed in other ways are not meant to give the same results.
    if len(given) != len(padded) or (at_end := next(lies_at, None)) is None:
        return False
    is_settled = False
    for inputs, is_varied in ((given, False), *_probes(given)):
        filled = [whole.clone() for whole in padded]
        for whole, x in zip(filled, inputs, strict=True):
            _corner(whole, x.shape, at_end).copy_(x)
        got, want = _results(captured, captured, held, filled), _unpadded_results(captured, held, inputs)
        if got is None or want is None:
            continue
        for number, (result, wanted) in enumerate(zip(got, want, strict=True)):
            if found := difference(_corner(result, wanted.shape, at_end), wanted):
                sizes = ", ".join(
                    f"{list(x.shape)} to {list(y.shape)}" for x, y in pairs if x.shape != y.shape
                )
                raise RuntimeError(
                    f"The bucket kernel's padding of {sizes} changes output {number}: {found}. Mask the "
                    "padding out in the model, or pad the inputs yourself if that is meant."
                )
        is_settled |= is_varied
    return is_settled


def _results(graph: Captured, captured: Captured, held: Held, inputs: Tensors) -> list[torch.Tensor] | None:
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


def _unpadded_results(captured: Captured, held: Held, inputs: Tensors) -> list[torch.Tensor] | None:
    """A graph often runs at other sizes than its own, which is enough if no size is written into it."""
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


def _corner(whole: torch.Tensor, shape: Sequence[int], at_end: bool) -> torch.Tensor:
    spans = zip(whole.shape, shape, strict=False)
    return whole[tuple(slice(max(have - want, 0), None) if at_end else slice(want) for have, want in spans)]


def _lies_in(x: torch.Tensor, whole: torch.Tensor, at_end: bool) -> bool:
    corner = _corner(whole, x.shape, at_end)
    return corner.shape == x.shape and bool(corner.isclose(x.to(whole.dtype), 0, 0, equal_nan=True).all())

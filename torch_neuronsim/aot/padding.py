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
from ..runtime import events
from . import listing
from .captured import Captured

Tensors = Sequence[torch.Tensor]
Held = Mapping[str, torch.Tensor]

_ORDER_OF_SUMS = 1e-4


def with_resized(captured: Captured, trace_again: Callable[[], Captured]) -> Captured:
    """A model that cannot be traced for other sizes has no results there to differ from."""
    try:
        resized = trace_again()
    except Exception:
        return captured
    own = {name: x for name, x in resized.constants.items() if name not in captured.constants}
    return dataclasses.replace(captured, resized=dataclasses.replace(resized, constants=own))


@torch.random.fork_rng(devices=[])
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
        for number in _repeatable(got, in_halves(whole)):
            result = got[number]
            if not result.dim():
                continue
            step = result.shape[axis] // (2 * size)
            difference = _difference(result, turned[number].roll(-step, axis)) or (
                want and _difference(result, want[number])
            )
            if difference:
                refuse(f"the rows of output {number} depend on the rest of the batch ({difference})")
        is_settled |= is_varied
    return is_settled


@torch.random.fork_rng(devices=[])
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
        for number in _repeatable(got, _results(captured, captured, held, filled)):
            if difference := _difference(_corner(got[number], want[number].shape, at_end), want[number]):
                sizes = ", ".join(
                    f"{list(x.shape)} to {list(y.shape)}" for x, y in pairs if x.shape != y.shape
                )
                raise RuntimeError(
                    f"The bucket kernel's padding of {sizes} changes output {number}: {difference}. Mask the "
                    "padding out in the model, or pad the inputs yourself if that is meant."
                )
        is_settled |= is_varied
    return is_settled


def _results(graph: Captured, captured: Captured, held: Held, inputs: Tensors) -> list[torch.Tensor] | None:
    """The outputs, with a zero for any that is the next state. None if the graph does not take these inputs."""
    named = graph.constants | captured.constants | dict(held)
    with (
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        events.muted(),
        contextlib.suppress(Exception),
    ):
        weights, state = ([named[spec.name] for spec in specs] for specs in (graph.weights, graph.state))
        state = [x.clone() for x in state]
        path = graph.path_for(graph.dynamic_sizes([x.shape for x in inputs]))
        outputs = listing.decode(path.graph)(*weights, *state, *(x.detach().clone() for x in inputs))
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


def _repeatable(first: Tensors, second: Tensors | None) -> list[int]:
    """The positions of the outputs that are not random."""
    return [n for n, pair in enumerate(zip(first, second or (), strict=False)) if not _difference(*pair)]


def _corner(whole: torch.Tensor, shape: Sequence[int], at_end: bool) -> torch.Tensor:
    spans = zip(whole.shape, shape, strict=False)
    return whole[tuple(slice(max(have - want, 0), None) if at_end else slice(want) for have, want in spans)]


def _lies_in(x: torch.Tensor, whole: torch.Tensor, at_end: bool) -> bool:
    corner = _corner(whole, x.shape, at_end)
    return corner.shape == x.shape and bool(corner.isclose(x.to(whole.dtype), 0, 0, equal_nan=True).all())


def _difference(got: torch.Tensor, want: torch.Tensor) -> str | None:
    """How two results differ, beyond what another order of summation explains."""
    if got.shape != want.shape:
        return f"its shape is {list(got.shape)} and not {list(want.shape)}"
    finite, slack = want[want.isfinite()], 0.0
    if finite.numel() and (want.is_floating_point() or want.is_complex()):
        slack = max(_ORDER_OF_SUMS, 2 * torch.finfo(want.dtype).eps) * finite.abs().max().item()
    wrong = ~torch.isclose(got, want, rtol=0, atol=slack, equal_nan=True)
    return f"{int(wrong.sum())} of {wrong.numel()} elements differ" if wrong.any() else None

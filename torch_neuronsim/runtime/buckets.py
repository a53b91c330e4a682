"""Chooses a bucket, pads up to it and slices back, and checks that this keeps a graph's results.

The check's runs are eager's and are thrown away, so the chip's rounding raises no false alarm.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from .._torch import TorchDispatchMode, tree_map
from . import events

_Output = TypeVar("_Output")

_NARROW = (torch.bfloat16, torch.float16)


def choose_bucket(size: int, buckets: Sequence[int]) -> int | None:
    """The smallest that holds `size`, if any does. With no `buckets`, they are the powers of two."""
    if not buckets:
        return 1 << (size - 1).bit_length()
    return min((bucket for bucket in buckets if bucket >= size), default=None)


def pad(tensor: torch.Tensor, shape: Sequence[int], fill: float = 0) -> torch.Tensor:
    """Grow each dimension at its end."""
    if tensor.shape == tuple(shape):
        return tensor
    sizes = zip(tensor.shape[::-1], shape[::-1], strict=True)
    return torch.nn.functional.pad(tensor, [n for have, want in sizes for n in (0, want - have)], value=fill)


def unpad(tensor: torch.Tensor, shape: Sequence[int], left_padded: bool = False) -> torch.Tensor:
    """A view without the padding. `shape` may leave out the last dimensions."""
    sizes = zip(tensor.shape, shape, strict=False)
    return tensor[
        tuple(slice(max(have - want, 0), None) if left_padded else slice(want) for have, want in sizes)
    ]


class _Repeatable(TorchDispatchMode):
    """Takes away what else varies with a tensor's shape: random draws, and the rounding of 16-bit floats."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not torch.ops.aten.view.dtype:
            args, kwargs = tree_map(_widened_dtype, (args, kwargs))
        result = op(*args, **(kwargs or {}))
        is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        return result.fill_(1) if is_random and isinstance(result, torch.Tensor) else result


def _widened_dtype(argument: Any) -> Any:
    return torch.float32 if isinstance(argument, torch.dtype) and argument in _NARROW else argument


def reference_run(
    graph: Callable[..., Any], args: Sequence[Any], writable: Collection[int]
) -> tuple[list[Any], list[Any]]:
    """The outputs, and the arguments as the run leaves them. The caller's are not written to."""
    with torch.no_grad(), torch.random.fork_rng([]), events.muted():
        own = [
            x.to(_widened_dtype(x.dtype), copy=n in writable) if isinstance(x, torch.Tensor) else x
            for n, x in enumerate(args)
        ]
        with _Repeatable():
            return list(graph(*own)), own


def first_difference(got: Mapping[str, object], want: Mapping[str, object]) -> tuple[str, str] | None:
    """The name of the first tensor that padding or splitting has changed, and how."""
    for name, result in got.items():
        wanted = want[name]
        if isinstance(result, torch.Tensor) and isinstance(wanted, torch.Tensor):
            how = _difference(result, wanted)
            if how:
                return name, how
    return None


def named_outputs(outputs: Iterable[_Output]) -> dict[str, _Output]:
    return {f"output {number}": output for number, output in enumerate(outputs)}


def _difference(got: torch.Tensor, want: torch.Tensor) -> str | None:
    """How two results differ, beyond what another order of summation explains."""
    if got.shape != want.shape:
        return f"its shape is {list(got.shape)} and not {list(want.shape)}"
    tolerance = 0.0
    if want.is_floating_point():
        # Masks hold the largest floats, which say nothing of the other values' size.
        sizes = want.abs()[want.abs() < 1e30]
        tolerance = max(2e-5, 2 * torch.finfo(want.dtype).eps) * sizes.max().item() if sizes.numel() else 0.0
    wrong = ~torch.isclose(got, want, rtol=0, atol=tolerance, equal_nan=True)
    if not wrong.any():
        return None
    largest = (got[wrong].double() - want[wrong].double()).abs().max()
    return f"{int(wrong.sum())} of {wrong.numel()} elements differ, by up to {largest:.3g}"

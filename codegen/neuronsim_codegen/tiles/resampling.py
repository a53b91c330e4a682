"""Interpolation. Each routine serves one, two or three axes, and so takes up to three scales."""

from collections.abc import Callable, Sequence
from functools import partial

from torch_neuronsim.machine.memory import View

from . import separable, stencils
from .stencils import Stencil

Ints = Sequence[int]
Scale = float | None
_Routines = tuple[Callable[..., None], Callable[..., None]]
_Mode = Callable[[int, int, Scale], list[Stencil]]


def _stencils(mode: _Mode, x: View, resized: View, scales: Sequence[Scale]) -> separable.Stencils:
    return list(map(mode, x.shape[2:], resized.shape[2:], scales))


def _snaps(x: View, size: Ints) -> bool:
    """Whether eager would take its kernel for small or channels-last images."""
    is_channels_last = len(size) > 1 and x.shape[1] > 3 and x.strides[1] == 1
    return is_channels_last or (len(size) == 2 and sum(size) <= 128)


def _nearest(centred: bool) -> _Routines:
    mode = partial(stencils.nearest, centred=centred)

    def forward(
        out: View, x: View, size: Ints, scale_0: Scale, scale_1: Scale = None, scale_2: Scale = None
    ) -> None:
        separable.apply(
            out, x, _stencils(partial(mode, snaps=_snaps(x, size)), x, out, (scale_0, scale_1, scale_2))
        )

    def backward(
        out: View,
        gradient: View,
        size: Ints,
        shape: Ints,
        scale_0: Scale,
        scale_1: Scale = None,
        scale_2: Scale = None,
    ) -> None:
        separable.apply_backward(
            out, gradient, _stencils(partial(mode, snaps=True), out, gradient, (scale_0, scale_1, scale_2))
        )

    return _named(forward, backward, "nearest_exact" if centred else "nearest")


def _filtered(name: str, mode: Callable[..., list[Stencil]]) -> _Routines:
    def forward(
        out: View,
        x: View,
        size: Ints,
        align_corners: bool,
        scale_0: Scale,
        scale_1: Scale = None,
        scale_2: Scale = None,
    ) -> None:
        separable.apply(
            out, x, _stencils(partial(mode, align_corners=align_corners), x, out, (scale_0, scale_1, scale_2))
        )

    def backward(
        out: View,
        gradient: View,
        size: Ints,
        shape: Ints,
        align_corners: bool,
        scale_0: Scale,
        scale_1: Scale = None,
        scale_2: Scale = None,
    ) -> None:
        aligned = partial(mode, align_corners=align_corners)
        separable.apply_backward(
            out, gradient, _stencils(aligned, out, gradient, (scale_0, scale_1, scale_2))
        )

    return _named(forward, backward, name)


def _named(forward: Callable[..., None], backward: Callable[..., None], name: str) -> _Routines:
    """Generated kernels import routines by their names."""
    forward.__name__, backward.__name__ = name, f"{name}_backward"
    return forward, backward


nearest, nearest_backward = _nearest(centred=False)
nearest_exact, nearest_exact_backward = _nearest(centred=True)
linear, linear_backward = _filtered("linear", stencils.linear)
cubic, cubic_backward = _filtered("cubic", stencils.cubic)
smooth_linear, smooth_linear_backward = _filtered(
    "smooth_linear", partial(stencils.antialiased, shape=stencils.triangle, radius=1)
)
smooth_cubic, smooth_cubic_backward = _filtered(
    "smooth_cubic", partial(stencils.antialiased, shape=stencils.keys, radius=2)
)

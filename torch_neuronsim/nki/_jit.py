"""`nki.jit` and `nki.simulate`."""

import functools
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from ..kernel import builder
from ..machine.errors import ProgramError
from ._context import frontend

# Keywords of AWS's that choose a framework or what its compiler prints.
_IGNORED = ("mode", "debug_kernel", "show_compiler_tb", "experimental_flags", "enable_device_dump")
_TARGET_OF_GENERATION = {"gen2": "trn1", "gen3": "trn2", "gen4": "trn3"}


class Kernel:
    """A function in the kernel language. `kernel[2](...)` or `kernel[4, 3](...)` launches a grid of it."""

    def __init__(self, fn: Callable[..., Any], keywords: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn: Callable[..., Any] = fn._fn if isinstance(fn, Kernel) else fn
        self._options = {key: value for key, value in keywords.items() if key not in _IGNORED}
        self._frontend = frontend()
        self._strided = self._options.pop("strided", False)
        if platform := self._options.pop("platform_target", None):
            self._options["target"] = _TARGET_OF_GENERATION.get(platform, platform)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._launch((), args, kwargs)

    def __getitem__(self, grid: int | tuple[int, ...]) -> "Launch":
        return Launch(self, tuple(grid) if isinstance(grid, tuple | list) else (grid,))

    def with_schedule(self, edges: Iterable[tuple[str, str | Sequence[str]]]) -> "Kernel":
        """This kernel with added order. An edge pairs an instruction's `name=` with those that it must follow."""
        pairs = [
            (later, earlier)
            for later, names in edges
            for earlier in ([names] if isinstance(names, str) else names)
        ]

        @functools.wraps(self._fn)
        def scheduled(*args: Any, **kwargs: Any) -> Any:
            result = self._fn(*args, **kwargs)
            for pair in pairs:
                builder.current().keep_behind(*pair)
            return result

        return Kernel(scheduled, self._options | {"strided": self._strided})

    def _launch(
        self, grid: tuple[int, ...], args: tuple[Any, ...], kwargs: dict[str, Any], arrays: bool = False
    ) -> Any:
        if not all(isinstance(size, numbers.Integral | torch.SymInt) and size > 0 for size in grid):
            raise ProgramError(
                f"the grid is {list(grid)}; give whole numbers of 1 or more, as in kernel[2](...)"
            )
        return self._frontend.launch(self._fn, grid, args, kwargs, self._options, self._strided, arrays)


class Launch:
    """A kernel with its grid."""

    def __init__(self, kernel: Kernel, grid: tuple[int, ...], arrays: bool = False) -> None:
        self.kernel, self.grid, self._arrays = kernel, grid, arrays

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.kernel._launch(self.grid, args, kwargs, self._arrays)

    def __getitem__(self, grid: int | tuple[int, ...]) -> "Launch":
        return Launch(self.kernel, self.kernel[grid].grid, self._arrays)


def jit(fn: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """Make a kernel of a function. Keywords are the backend's options, such as `target`, and `strided`.

    Called with tensors or arrays, the kernel runs on the simulated core, and may write to them. It sees them
    dense, or with `strided` as they lie. With meta tensors it is only timed. In a compiled model it joins the
    device region, and in another kernel it is inlined.
    """
    return functools.partial(jit, **kwargs) if fn is None else Kernel(fn, kwargs)


def simulate(kernel: Callable[..., Any]) -> Launch:
    """The kernel as a function of NumPy arrays. A plain function is made a kernel first."""
    if isinstance(kernel, Launch):
        return Launch(kernel.kernel, kernel.grid, arrays=True)
    return Launch(kernel if isinstance(kernel, Kernel) else jit(kernel), (), arrays=True)

"""This rank's simulated core, as a training script sees it: somewhere to put modules and to run functions.

Tensors stay ordinary tensors in host memory, which stands for the core's HBM. What moves is the computation.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from .._torch import dynamo_config, training
from ..aws_flags import bf16_options
from ..frontend.dynamo.backend import neuronsim
from ..options import Options
from ..runtime import hbm
from ..runtime.batching import one_program
from . import bf16

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# What `xla_device()` returns. It equals the CPU, and is told from it by identity.
CORE = torch.device("cpu")

# By `id`, because tensors compare by their elements.
_placed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_given: ContextVar[Mapping[str, Any] | None] = ContextVar("options", default=None)


def is_core(device: Any) -> bool:
    return device is CORE or (
        isinstance(device, str | torch.device) and str(device).partition(":")[0] == "xla"
    )


def host_device(device: Any) -> torch.device | None:
    """Where the tensors for a device live."""
    return None if device is None else CORE if is_core(device) else torch.device(device)


@contextmanager
def using(options: Mapping[str, Any] | None) -> Iterator[None]:
    """The backend's options for what runs on the core inside the block, beside those of the environment."""
    token = _given.set({**(_given.get() or {}), **(options or {})})
    try:
        yield
    finally:
        _given.reset(token)


def current_options(is_model: bool = False) -> Options:
    return Options.parse({**bf16_options(narrows=is_model), **(_given.get() or {})})


def compiled(
    function: Callable[_Arguments, _Result], is_model: bool = True, **how: Any
) -> Callable[_Arguments, _Result]:
    """The function on the core, with the options in force at each call.

    XLA's bf16 variables narrow a model's code. Other code, such as an update of master weights, keeps its dtypes.
    """

    @functools.cache
    def under(options: Options) -> Callable[_Arguments, _Result]:
        named = vars(options) | {"buckets": None}
        entry = torch.compile(function, backend=neuronsim, options=named, isolate_recompiles=True, **how)  # type: ignore[call-overload]
        # Each entry has a limit of its own, and the one on their sum would count all the models of a process.
        return dynamo_config.patch(accumulated_recompile_limit=sys.maxsize)(entry)

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if training.is_being_traced():
            return function(*args, **kwargs)
        with bf16.autocast() if is_model else hbm.on_device():
            return under(current_options(is_model))(*args, **kwargs)

    return call


def on_core(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For functions of ours, which serve any number of models and are never left to the host."""
    return compiled(function, is_model=False, fullgraph=True, dynamic=False, recompile_limit=sys.maxsize)


def for_each(function: Callable[..., None]) -> Callable[[Iterable[Sequence[Any]]], None]:
    """`on_core` for a function that writes in place, to be called with each row of arguments.

    It is compiled once for each distinct row of shapes, and all rows run as one program.
    """
    single = on_core(function)

    def call(rows: Iterable[Sequence[Any]]) -> None:
        with nullcontext() if training.is_being_traced() else one_program():
            for row in rows:
                single(*row)

    return call


def place(model: nn.Module, on: bool = True) -> None:
    """From now on a call of the model, or of any part of it, runs on the core. Or it no longer does."""
    (bf16.narrow if on else bf16.restore)(model)
    for module in model.modules():
        call = compiled(training.plain_call)
        if bf16.is_narrowed(module):
            call = functools.partial(bf16.call_from_host, call)
        training.redirect_calls(module, functools.partial(_call, call, module) if on else None)
    for parameter in model.parameters():
        if on:
            _placed[id(parameter)] = parameter
        else:
            _placed.pop(id(parameter), None)


def is_placed(parameter: Tensor) -> bool:
    return id(parameter) in _placed


def allow_cuda_autocast() -> None:
    """With no GPU, PyTorch turns such a block off, or refuses bf16, and leaves no trace of what was asked."""
    if not torch.cuda.is_available():
        vars(torch.cuda.amp.common)["amp_definitely_not_available"] = lambda: False
        vars(torch.cuda)["is_bf16_supported"] = lambda including_emulation=True: True


def carried_autocast() -> AbstractContextManager[Any]:
    """Scripts turn autocast on for "xla" or "cuda", and the core's tensors are the CPU's."""
    for device in ("xla", "cuda"):
        if torch.is_autocast_enabled(device):
            return torch.autocast("cpu", torch.get_autocast_dtype(device))
    return nullcontext()


def _call(call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with carried_autocast():
        return call(module, *args, **kwargs)

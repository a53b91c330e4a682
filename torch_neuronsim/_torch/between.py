"""The code that Dynamo leaves to eager PyTorch between graphs: making less of it, and watching the rest."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily

_Context = AbstractContextManager[Any]


@functools.cache
def trace_more() -> None:
    """Have Dynamo trace recurrent modules, a transformer with a mask, and optimizers with `fused=True`."""
    torch._dynamo.config.allow_rnn = True
    substitute = functools.partial(torch.compiler.substitute_in_graph, skip_signature_check=True)
    substitute(torch.nn.modules.transformer._detect_is_causal_mask)(_said_to_be_causal)
    # This wraps the fused steps, and it is the wrappers that Dynamo will meet.
    eval_frame.TorchPatcher.patch()
    for name in ("adagrad", "adam", "sgd"):
        module = importlib.import_module(f"torch.optim.{name}")
        substitute(getattr(module, f"_fused_{name}"))(_in_float32(getattr(module, f"_single_tensor_{name}")))


def _said_to_be_causal(
    mask: torch.Tensor | None, is_causal: bool | None = None, size: int | None = None
) -> bool:
    """The original reads the mask's values, for a hint that changes no result."""
    return is_causal is True


def _in_float32(plain_step: Callable[..., None]) -> Callable[..., None]:
    """A fused step is the plain one, but rounds 16-bit tensors only when it stores them."""

    def step(params: list[Any], grads: list[Any], *state: list[Any], **options: Any) -> None:
        narrow = (torch.bfloat16, torch.float16)
        given = [params, grads, *state]
        wide = [
            [x.float() if x is not None and x.dtype in narrow else x for x in each]
            if isinstance(each, list)
            else each
            for each in given
        ]
        plain_step(*wide, **options)
        for held, updated in zip(given, wide, strict=True):
            for n, x in enumerate(updated if isinstance(held, list) and held is not grads else ()):
                if held[n] is None and x is not None:
                    held[n] = x.to(params[n].dtype)
                elif x is not None and held[n].dtype in narrow:
                    held[n].copy_(x)

    return step


def backend_called_by(frame: FrameType) -> Any:
    """If this is the frame in which a compiled function was entered, the backend that it was compiled with."""
    if frame.f_code.co_name != "compile_wrapper" or frame.f_globals is not vars(eval_frame):
        return None
    backend = eval_frame.innermost_backend(frame.f_locals["callback"])
    return getattr(backend, "compiler_fn", backend)


class Watcher(TorchDispatchMode):
    """Tells a listener of each op that this thread runs outside autograd's engine. Dynamo still compiles."""

    supports_higher_order_operators = True

    def __init__(self, listener: Callable[[Any], None]) -> None:
        super().__init__()
        self._listener = listener

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if torch._C._current_autograd_node() is None:
            self._listener(op)
        return result

    @classmethod
    def is_on(cls) -> bool:
        return isinstance(_get_current_dispatch_mode(), cls)

    @classmethod
    def paused(cls) -> _Context:
        return _pop_mode_temporarily() if cls.is_on() else contextlib.nullcontext()

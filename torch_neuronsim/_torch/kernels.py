"""What a kernel in a model needs to know while Dynamo is still tracing that model."""

from collections.abc import Mapping
from typing import Any

from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.symbolic_convert import InstructionTranslator


def backend_options(backend: str) -> Mapping[str, Any]:
    """The options that torch.compile was given, if it was given this backend."""
    wrapper = innermost_backend(InstructionTranslator.current_tx().output.compiler_fn)  # type: ignore[arg-type]
    function = getattr(wrapper, "compiler_fn", wrapper)
    is_ours = getattr(function, "__name__", None) == backend
    return getattr(wrapper, "kwargs", {}).get("options", {}) if is_ours else {}

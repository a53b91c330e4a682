"""The options that AWS's compiler would use, from its flags and its environment variables."""

import os
from collections.abc import Sequence
from typing import Any

from ..errors import OptionError
from ..options import Options

Flags = str | Sequence[str] | None

_FLAG_OF_VARIABLE = {
    "NEURON_PLATFORM_TARGET_OVERRIDE": "--target",
    "NEURON_RT_VIRTUAL_CORE_SIZE": "--lnc",
    "NEURON_LOGICAL_NC_CONFIG": "--lnc",
}


def options_for(compiler_args: Flags, *, needs_target: bool = False, **named: Any) -> Options:
    """Weakest first: AWS's default of bf16 products, the variables, NEURON_CC_FLAGS, and `compiler_args`."""
    all_bf16 = "1" in (os.environ.get("XLA_USE_BF16"), os.environ.get("XLA_DOWNCAST_BF16"))
    words = [f"--auto-cast={'all' if all_bf16 else 'matmult'}"]
    words += [
        f"{flag}={value}" for name, flag in _FLAG_OF_VARIABLE.items() if (value := os.environ.get(name))
    ]
    ambient = " ".join([*words, os.environ.get("NEURON_CC_FLAGS", "")])
    if not isinstance(compiler_args, str | list | tuple | None):
        raise OptionError(f"compiler_args takes a string or a list of strings, not {compiler_args!r}.")
    flags = (
        [f"{ambient} {compiler_args}"]
        if isinstance(compiler_args, str)
        else [ambient, *(compiler_args or ())]
    )
    text = " ".join(map(str, flags))
    if needs_target and "--target" not in text:
        raise OptionError(
            "cpu_backend=True needs a target among the flags, as in compiler_args='--target=trn2'."
        )
    if os.environ.get("NEURON_FRAMEWORK_DEBUG", "0") not in ("", "0") and not named.get("dump_dir"):
        named["dump_dir"] = "neuron_debug"
    if all_bf16:
        named["stochastic_rounding"] = True
    return Options.parse({"compiler_args": flags, "cache": "--no_cache" not in text.split(), **named})

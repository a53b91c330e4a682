"""The options that AWS's compiler would use, from its flags and its environment variables."""

import os
from typing import Any

from ..aws_flags import Flags as Flags
from ..aws_flags import bf16_options, requested
from ..errors import OptionError
from ..options import Options


def options_for(compiler_args: Flags, *, needs_target: bool = False, **named: Any) -> Options:
    """What the flags and the environment ask for."""
    asked = requested(compiler_args)
    if needs_target and "target" not in asked:
        raise OptionError(
            "cpu_backend=True needs a target among the flags, as in compiler_args='--target=trn2'."
        )
    if os.environ.get("NEURON_FRAMEWORK_DEBUG", "0") not in ("", "0") and not named.get("dump_dir"):
        named["dump_dir"] = "neuron_debug"
    return Options.parse(asked | bf16_options() | named)

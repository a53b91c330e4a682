"""The round trip of a generated kernel: dumped with a stamp, and found by it once a user has edited it."""

import hashlib
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..errors import OptionError
from ..machine.control import Read, mapped
from ..machine.errors import KernelWarning
from .plan import Kernel, LaunchSpec, Plan

_STAMP = re.compile(r"^# Stands for (\w+) ([0-9a-f]{12})\b", re.MULTILINE)


def _digest(kernel: Kernel) -> str:
    return hashlib.sha256(kernel.source.encode()).hexdigest()[:12]


def stamped(kernel: Kernel) -> str:
    """The source as it is dumped."""
    advice = 'To run an edit of it in the model, keep this line and name the file in the option "kernels".'
    return f"# Stands for {kernel.name} {_digest(kernel)}.\n# {advice}\n{kernel.source}"


def apply_edits(plan: Plan, paths: Sequence[str]) -> None:
    """Launch each file in place of the kernel that its stamp names. A file may be for another of the model's graphs."""
    edited: dict[Kernel, Kernel] = {}
    for path in paths:
        name, digest, source = _read(path)
        namesakes = {_digest(kernel): kernel for kernel in plan.kernels if kernel.name == name}
        if original := namesakes.get(digest):
            edited[original] = replace(original, source=source, path=path)
        elif namesakes:
            warnings.warn(
                f"{path} is not used in this {plan.phase} graph, whose {name} has other shapes, dtypes or ops than "
                "the one that was dumped. Dump it again, and carry the edit over.",
                KernelWarning,
                stacklevel=1,
            )

    def with_edit(step: LaunchSpec | Read) -> LaunchSpec | Read:
        return step if isinstance(step, Read) else step._replace(kernel=edited.get(step.kernel, step.kernel))

    for region in plan.regions:
        region.body = mapped(region.body, with_edit)


def _read(path: str) -> tuple[str, str, str]:
    try:
        source = Path(path).read_text()
    except (OSError, UnicodeError) as error:
        raise OptionError(f"kernels names {path!r}, which cannot be read ({error}).") from None
    if (stamp := _STAMP.search(source)) is None:
        raise OptionError(
            f"{path} has no line '# Stands for ...'. Start from a kernel_*.py of dump_dir, and keep it."
        )
    if not re.search(rf"\b{stamp[1]}\b", source[stamp.end() :]):
        raise OptionError(f"{path} does not define {stamp[1]}. Keep the name of the function.")
    return stamp[1], stamp[2], source

"""AWS's scripts ask for mixed precision with `torch.autocast("cuda")`, on machines that have no GPU."""

from contextlib import AbstractContextManager, nullcontext

import torch


def allow_cuda() -> None:
    """Left alone, PyTorch turns such a block off, or refuses bfloat16, and leaves no trace of what was asked."""
    if not torch.cuda.is_available():
        vars(torch.cuda.amp.common)["amp_definitely_not_available"] = lambda: False
        vars(torch.cuda)["is_bf16_supported"] = lambda including_emulation=True: True


def on_host() -> AbstractContextManager[object]:
    """The simulated chip's tensors are CPU tensors, so their autocast must follow."""
    for device in ("cuda", "xla"):
        if torch.is_autocast_enabled(device):
            return torch.autocast("cpu", torch.get_autocast_dtype(device))
    return nullcontext()

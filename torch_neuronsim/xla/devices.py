"""The one device that a process has."""

import torch
from torch.types import Device

from ..parallel.core import CORE


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    return CORE


def device(index: int | None = None) -> torch.device:
    return CORE


def device_type() -> str:
    return "NEURON"


def xla_device_hw(device: Device) -> str:
    return device_type()


def get_xla_supported_devices(devkind: str | None = None, max_devices: int | None = None) -> list[str]:
    return ["xla:0"]


def autocast(
    device: Device, enabled: bool = True, dtype: torch.dtype | None = None, cache_enabled: bool = True
) -> torch.autocast:
    return torch.autocast("cpu", dtype or torch.bfloat16, enabled, cache_enabled)


def manual_seed(seed: int, device: Device = None) -> None:
    """The core takes its seeds from PyTorch's default generator."""
    torch.manual_seed(seed)


def get_rng_state(device: Device = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(seed: int | torch.Tensor, device: Device = None) -> None:
    """Takes a seed, or what `get_rng_state` gave."""
    if isinstance(seed, torch.Tensor) and seed.dim():
        torch.set_rng_state(seed)
    else:
        torch.manual_seed(int(seed))

"""Loaders that on AWS send batches ahead to the device. Here batches are in place, and each ends a step."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.types import Device

from .steps import mark_step


class MpDeviceLoader:
    def __init__(self, loader: Any, device: Device, **prefetching: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            yield batch
            mark_step()

    def __len__(self) -> int:
        return len(self._loader)


class _OnePass(MpDeviceLoader):
    """Scripts call `next` on this, as well as `len`."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader, None)
        self._batches = super().__iter__()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._batches)


class ParallelLoader:
    def __init__(self, loader: Any, devices: Sequence[Any], **prefetching: Any) -> None:
        self._loader = loader

    def per_device_loader(self, device: Device) -> Iterator[Any]:
        return _OnePass(self._loader)


def send_cpu_data_to_device(datas: Any, device: Device, input_sharding: Any = None) -> Any:
    return datas

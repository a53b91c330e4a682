"""The names of torch_xla that training scripts call. docs/training.md says what runs where."""

from types import ModuleType

import torch

from . import devices, loaders, steps, world
from .redirection import install as install


def _from(module: ModuleType, names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names.split()}


AWS_MODULES: dict[str, dict[str, object]] = {
    "torch_xla": {
        **_from(devices, "device manual_seed"),
        **_from(steps, "compile step sync"),
        **_from(world, "launch"),
        # Libraries choose their calls by this, and those of torch_xla follow PyTorch's.
        "__version__": torch.__version__.partition("+")[0],
    },
    "torch_xla.amp": _from(devices, "autocast"),
    "torch_xla.core.xla_model": {
        **_from(devices, "xla_device xla_device_hw get_xla_supported_devices get_rng_state set_rng_state"),
        **_from(steps, "mark_step add_step_closure wait_device_ops optimizer_step reduce_gradients save"),
        **_from(world, "is_master_ordinal master_print rendezvous mesh_reduce broadcast_master_param"),
        **_from(world, "all_reduce all_gather reduce_scatter REDUCE_SUM REDUCE_MAX REDUCE_MIN"),
        **_from(loaders, "send_cpu_data_to_device"),
        "get_ordinal": world.global_ordinal,
        "get_local_ordinal": world.local_ordinal,
        "xrt_world_size": world.world_size,
    },
    "torch_xla.debug.metrics": _from(steps, "metrics_report"),
    "torch_xla.distributed.parallel_loader": _from(loaders, "MpDeviceLoader ParallelLoader"),
    # transformers imports this wherever it finds torch_xla.
    "torch_xla.distributed.spmd": {},
    "torch_xla.distributed.xla_backend": {},
    "torch_xla.distributed.xla_multiprocessing": _from(world, "spawn"),
    "torch_xla.runtime": _from(world, "world_size global_ordinal local_ordinal")
    | _from(devices, "device_type"),
    "torch_xla.utils.checkpoint": _from(steps, "checkpoint"),
}

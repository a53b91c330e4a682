import torch

import torch_neuronsim
from torch_neuronsim import nki


def seconds(kernel, target, dtype, *shapes):
    """A kernel's predicted time on one physical core, from the shapes of its tensors alone."""
    with torch_neuronsim.profile() as profile:
        nki.jit(lambda *tensors: kernel(*tensors), target=target.name, logical_nc_config=1)(
            *(torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
        )
    return profile.summary()["device_time_s"]

"""Several ranks: in processes that torch.distributed joins, or on threads of this one."""

from ..machine import fabric
from . import process_fabric

fabric.of_process.append(process_fabric.if_joined)

"""Every private name of PyTorch that this project uses, so that a new release is checked in one place."""

from torch._decomp import core_aten_decompositions, decomposition_table, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext, detect_fake_mode
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.nn.utils.stateless import _reparametrize_module as reparametrize_module
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils._sympy.printers import PythonPrinter

import torch  # isort: skip

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "PythonPrinter",
    "TracingContext",
    "aot_autograd",
    "core_aten_decompositions",
    "decomposition_table",
    "default_partition",
    "detect_fake_mode",
    "enable_python_dispatcher",
    "get_decompositions",
    "is_dense",
    "reparametrize_module",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "unset_fake_temporarily",
]


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def storage_identity(tensor: torch.Tensor) -> int:
    """The same for all views of one allocation, real or fake."""
    return tensor.untyped_storage()._cdata


def is_python_float(placeholder: torch.fx.Node) -> bool:
    """Whether an input of a Dynamo graph is a Python float that was wrapped in a tensor."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))


def is_composite(op: OpOverload) -> bool:
    """Whether PyTorch defines the op in terms of others."""
    return op._can_decompose()

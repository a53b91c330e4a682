"""`nki.isa`: one call emits one instruction, which writes into `dst`.

Each function takes the fields of its declaration in `machine.isa`, where its rules and meaning are.
"""

from collections.abc import Callable
from typing import Any

from ..machine.builder import current
from ..machine.errors import ProgramError
from ..machine.instruction import Engine, Instruction
from ..machine.isa import collective as collectives
from ..machine.isa import dma, gpsimd, ranking, scalar, tensor, vector
from ..machine.memory import Rows, View

engine = Engine


def _emitter(kind: Callable[..., Instruction]) -> Callable[..., Instruction]:
    def emit(*args: Any, name: str | None = None, **kwargs: Any) -> Instruction:
        # An operator is passed as the `nki.language` function of that name.
        args = tuple([arg.__name__ if callable(arg) else arg for arg in args])
        kwargs = {key: arg.__name__ if callable(arg) else arg for key, arg in kwargs.items()}
        return current().emit(kind(*args, **kwargs))

    emit.__doc__ = kind.__doc__
    return emit


nc_matmul = _emitter(tensor.NcMatmul)
nc_transpose = _emitter(tensor.NcTranspose)

tensor_tensor = _emitter(vector.TensorTensor)
tensor_scalar = _emitter(vector.TensorScalar)
scalar_tensor_tensor = _emitter(vector.ScalarTensorTensor)
tensor_reduce = _emitter(vector.TensorReduce)
tensor_tensor_scan = _emitter(vector.TensorTensorScan)
tensor_copy = _emitter(vector.TensorCopy)
tensor_copy_predicated = _emitter(vector.TensorCopyPredicated)
reciprocal = _emitter(vector.Reciprocal)
memset = _emitter(vector.Memset)
max8 = _emitter(ranking.Max8)
nc_find_index8 = _emitter(ranking.NcFindIndex8)
nc_match_replace8 = _emitter(ranking.NcMatchReplace8)
rng = _emitter(vector.Rng)
set_rng_seed = _emitter(vector.SetRngSeed)

activation = _emitter(scalar.Activation)

iota = _emitter(gpsimd.Iota)
affine_select = _emitter(gpsimd.AffineSelect)
nc_n_gather = _emitter(gpsimd.NcNGather)
gpsimd_function = _emitter(gpsimd.GpsimdFunction)
gpsimd_assert = _emitter(gpsimd.GpsimdAssert)

collective = _emitter(collectives.Collective)
rank_id = _emitter(collectives.RankId)


def dma_copy(
    dst: View | Rows, src: View | Rows, *, name: str | None = None, mergeable: bool = False
) -> Instruction:
    """dst = src. One of them may be rows of an HBM tensor, from `vector_select`."""
    match dst, src:
        case View(), View():
            return current().emit(dma.DmaCopy(dst, src, mergeable=mergeable))
        case View(), Rows():
            return current().emit(dma.DmaGather(dst, src.table, src.index))
        case Rows(), View():
            return current().emit(dma.DmaScatter(dst.table, src, dst.index))
    raise ProgramError("dma_copy takes two tensors, of which at most one is indirect")


def dma_compute(
    dst: Rows,
    srcs: list[View | Rows],
    reduce_op: Callable[..., View],
    *,
    unique_indices: bool = True,
    name: str | None = None,
) -> Instruction:
    """Scatter-add: `srcs` is [dst, tile], and dst is rows of an HBM tensor, from `vector_select`."""
    if not (isinstance(dst, Rows) and len(srcs) == 2 and srcs[0] is dst and isinstance(srcs[1], View)):
        raise ProgramError(
            "dma_compute is supported only as a scatter-add: dma_compute(rows, [rows, tile], nl.add)"
        )
    if reduce_op.__name__ != "add":
        raise ProgramError(f"dma_compute only adds, and cannot {reduce_op.__name__}")
    return current().emit(dma.DmaScatterAdd(dst.table, srcs[1], dst.index))

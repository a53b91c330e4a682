"""Whether a model's weights and cache fit, from their shapes alone."""

import copy
from typing import Any

from ..aot import DoesNotFitError
from ..extensions.toolchain import load_toolchain
from ..parallel import NxDParallelState
from ..tracing.flags import options_for
from .config import NeuronConfig, compiler_args
from .decoder import Decoder

# A suggestion leaves room for activations.
_SUGGESTED_SHARE = 0.9


def check_fit(model: Any, config: NeuronConfig) -> None:
    target = load_toolchain(options_for(compiler_args(config))).target
    target.check_ranks(config.tp_degree)
    weights, cache = _bytes_of_a_rank(model, config, config.tp_degree)
    capacity = target.hbm_capacity(alone=config.tp_degree == 1)
    if weights + cache <= capacity:
        return
    most, room = target.instance_cores // target.cores, _SUGGESTED_SHARE * target.hbm_capacity(alone=False)
    degrees = sorted({most, *(2**n for n in range(most.bit_length()))})
    enough = (n for n in degrees if n > config.tp_degree and sum(_bytes_of_a_rank(model, config, n)) <= room)
    if degree := next(enough, None):
        remedy = f"tp_degree={degree} would do."
    else:
        remedy = f"Even tp_degree={most} is too few: lower seq_len or batch_size, or set quantized=True."
    raise DoesNotFitError(
        f"The model does not fit: with tp_degree={config.tp_degree}, a rank needs {weights / 2**30:,.2f} GiB "
        f"for weights and {cache / 2**30:,.2f} GiB for the KV cache, and on {target.name} it has "
        f"{capacity / 2**30:,.2f} GiB. {remedy}"
    )


def _bytes_of_a_rank(model: Any, config: NeuronConfig, ranks: int) -> tuple[int, int]:
    config = copy.copy(config)
    config.tp_degree = ranks
    with NxDParallelState(ranks, 0, ranks):
        decoder = Decoder(model, config)
    return sum(x.nbytes for x in decoder.parameters()), sum(x.nbytes for x in decoder.layers.buffers())

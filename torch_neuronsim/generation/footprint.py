"""Whether a model's weights and cache fit, from their shapes alone."""

import copy

from transformers import PretrainedConfig

from ..extensions.toolchain import load_toolchain
from ..machine.targets import Target
from ..parallel import NxDParallelState
from ..runtime.fit import Footprint, check_fits
from ..tracing.flags import options_for
from .config import NeuronConfig, compiler_args
from .decoder import Decoder

# A suggestion leaves room for activations.
_SUGGESTED_SHARE = 0.9


def check_fit(model: PretrainedConfig, config: NeuronConfig) -> None:
    target = load_toolchain(options_for(compiler_args(config))).target
    target.check_ranks(config.tp_degree)
    ranks = config.tp_degree
    footprint, subject = _footprint(model, config, ranks), f"With tp_degree={ranks}, a rank of the model"
    check_fits(footprint, target, subject, alone=ranks == 1, remedy=lambda: _remedy(model, config, target))


def _remedy(model: PretrainedConfig, config: NeuronConfig, target: Target) -> str:
    most, room = target.instance_cores // target.cores, _SUGGESTED_SHARE * target.hbm_capacity(alone=False)
    for degree in sorted({most, *(2**n for n in range(most.bit_length()))}):
        if degree > config.tp_degree and sum(_footprint(model, config, degree).values()) <= room:
            return f"tp_degree={degree} would do."
    return f"Even tp_degree={most} is too few: lower seq_len or batch_size, or set quantized=True."


def _footprint(model: PretrainedConfig, config: NeuronConfig, ranks: int) -> Footprint:
    config = copy.copy(config)
    config.tp_degree = ranks
    with NxDParallelState(ranks, 0, ranks):
        decoder = Decoder(model, config)
    return {
        "weights": sum(x.nbytes for x in decoder.parameters()),
        "KV cache": sum(x.nbytes for x in decoder.layers.buffers()),
    }

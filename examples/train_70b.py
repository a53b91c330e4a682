"""Predicts a training step of Llama 2 70B on eight trn1.32xlarge instances, in one process and with no weights."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from torch_neuronsim.parallel import ColumnParallelLinear, ParallelEmbedding, RowParallelLinear
from torch_neuronsim.pipeline import estimate_step
from torch_neuronsim.training import NeuronZero1Optimizer

TENSOR, PIPELINE, DATA = 8, 8, 4
MICROBATCHES, LENGTH = 64, 4096
CONFIG = LlamaConfig(
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    max_position_embeddings=LENGTH,
)


def sharded_llama():
    model = LlamaForCausalLM(CONFIG)
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            sizes, common = module.weight.shape[::-1], {"bias": False, "reduce_dtype": torch.bfloat16}
            if name.endswith(("o_proj", "down_proj")):
                shard = RowParallelLinear(*sizes, input_is_parallel=True, **common)
            else:
                shard = ColumnParallelLinear(*sizes, gather_output=name == "lm_head", **common)
            model.set_submodule(name, shard)
    model.set_input_embeddings(ParallelEmbedding(CONFIG.vocab_size, CONFIG.hidden_size))
    return model.to(torch.bfloat16)


tokens = torch.empty(MICROBATCHES, LENGTH, dtype=torch.int64, device="meta")
profile = estimate_step(
    sharded_llama,
    {"input_ids": tokens, "labels": tokens},
    tensor_parallel_size=TENSOR,
    pipeline_parallel_size=PIPELINE,
    data_parallel_size=DATA,
    transformer_layer_cls=LlamaDecoderLayer,
    num_microbatches=MICROBATCHES,
    activation_checkpointing=True,
    optimizer=lambda parameters: NeuronZero1Optimizer(parameters, torch.optim.AdamW, lr=1e-4),
    use_zero1_optimizer=True,
    options={"target": "trn1"},
)
print(profile)
print(f"{DATA * tokens.numel() / profile.summary()['step_time_s']:,.0f} tokens a second")

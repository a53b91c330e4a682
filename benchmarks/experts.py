"""The share of DMA bandwidth at which one token reads its experts, in one layer of Qwen3-30B-A3B."""

import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import torch_neuronsim
from torch_neuronsim.machine.targets import DMA_ENGINES, TRN1, TRN2

CONFIG = Qwen3MoeConfig(experts_implementation="grouped_mm")
CHOSEN_BYTES = CONFIG.num_experts_per_tok * 3 * CONFIG.hidden_size * CONFIG.moe_intermediate_size * 2

with torch.device("meta"):
    layer = Qwen3MoeSparseMoeBlock(CONFIG).bfloat16().requires_grad_(False)
    x = torch.empty(1, 1, CONFIG.hidden_size, dtype=torch.bfloat16)

for target, cores in ((TRN2, 1), (TRN2, 2), (TRN1, 1)):
    options = {"target": target.name, "logical_nc_config": cores}
    seconds = torch_neuronsim.estimate(layer, x, options=options).summary()["device_time_s"]
    least = CHOSEN_BYTES / (cores * DMA_ENGINES * target.dma_engine_bytes_per_ns * 1e9)
    times = f"{least * 1e6:.0f} / {seconds * 1e6:.0f} us"
    print(f"{target.name} x {cores}: bytes alone / layer = {times} = {least / seconds:.2f}")

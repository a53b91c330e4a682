"""Trains a small Llama with ZeRO-1 on a simulated core in each process, and resumes where it left off.

torchrun --nproc-per-node=2 examples/train.py checkpoints/
"""

import sys

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import torch_neuronsim
from torch_neuronsim import training

dist.init_process_group("gloo")
torch.manual_seed(0)
folder, rank = sys.argv[1], dist.get_rank()

config = training.neuronx_distributed_config(optimizer_config={"zero_one_enabled": True})
llama = LlamaConfig(
    vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)
model = training.initialize_parallel_model(config, LlamaForCausalLM, llama)
optimizer = training.initialize_parallel_optimizer(config, torch.optim.AdamW, model.parameters(), lr=3e-3)
first = (
    training.load_checkpoint(folder, model=model, optimizer=optimizer)
    if training.has_checkpoint(folder)
    else 0
)

for step in range(first, first + 5):
    ids = (torch.arange(32) + 32 * rank + step).remainder(256).view(2, 16)
    with torch_neuronsim.profile() as profile:
        optimizer.zero_grad()
        loss = model.run_train(input_ids=ids, labels=ids)
        optimizer.step()
    if rank == 0:
        print(f"step {step}: loss {loss:.3f}, predicted {profile.summary()['latency_s'] * 1e3:.2f} ms")

training.save_checkpoint(folder, f"step_{step}", model, optimizer, user_content=step + 1, num_kept_ckpts=2)
dist.destroy_process_group()

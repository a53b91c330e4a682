"""The measured training run: BERT-large, phase 1, in bfloat16 on the 32 cores of a trn1.32xlarge."""

import torch
import transformers
from transformers.models.bert.modeling_bert import BertLayer

from torch_neuronsim.pipeline import estimate_step

CORES, MICROBATCH, GLOBAL_BATCH, LENGTH = 32, 16, 16384, 128


def bert_large():
    config = transformers.BertConfig(
        hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096
    )
    return transformers.BertForPreTraining(config).to(torch.bfloat16)


def time_per_microbatch(target):
    """A whole step, with its all-reduce and its optimizer, over the number of microbatches."""
    tokens = torch.empty(GLOBAL_BATCH // CORES, LENGTH, dtype=torch.int64, device="meta")
    inputs = dict.fromkeys(["input_ids", "token_type_ids", "attention_mask", "labels"], tokens)
    microbatches = len(tokens) // MICROBATCH
    profile = estimate_step(
        bert_large,
        inputs | {"next_sentence_label": tokens[:, 0]},
        data_parallel_size=CORES,
        transformer_layer_cls=BertLayer,
        num_microbatches=microbatches,
        optimizer=torch.optim.AdamW,
        options={"target": target.name, "stochastic_rounding": True, "fallback": "error"},
    )
    return profile.summary()["step_time_s"] / microbatches


ROWS = {"trn1-bert-large-pretrain-mb16": time_per_microbatch}

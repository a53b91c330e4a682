"""Small models for the tests of pipelines, and one process's answers for them."""

import copy

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from torch_neuronsim.parallel import ColumnParallelLinear, RowParallelLinear

LlamaLayer = transformers.models.llama.modeling_llama.LlamaDecoderLayer
GPT2Block = transformers.models.gpt2.modeling_gpt2.GPT2Block


def llama(layers=2, **config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=64, num_hidden_layers=layers, **sizes | config)
    )


def gpt2():
    torch.manual_seed(0)
    config = {"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16}
    quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**config, **quiet))


def tokens(batch=4):
    ids = torch.randint(64, (batch, 8), generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids, "labels": ids}


def shard_llama(model):
    """Puts parallel layers, with the same weights, in the place of each decoder layer's."""
    for name, linear in list(model.model.layers.named_modules()):
        if isinstance(linear, nn.Linear):
            sizes = linear.in_features, linear.out_features
            if name.endswith(("o_proj", "down_proj")):
                shard = RowParallelLinear(*sizes, bias=False, input_is_parallel=True)
            else:
                shard = ColumnParallelLinear(*sizes, bias=False, gather_output=False)
            shard._fill("weight", linear.weight)
            model.model.layers.set_submodule(name, shard)
    return model


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x + torch.tanh(self.linear(x))


class Tied(nn.Module):
    """Its head comes first and shares the embedding's weight, and the embedding also skips to the end."""

    def __init__(self, layers=4, width=8):
        super().__init__()
        self.head = nn.Linear(width, 64, bias=False)
        self.scale = nn.Parameter(torch.ones(width))
        self.embed = nn.Embedding(64, width)
        self.layers = nn.ModuleList(Block(width) for _ in range(layers))
        self.head.weight = self.embed.weight

    def forward(self, input_ids, labels):
        x = first = self.embed(input_ids)
        for layer in self.layers:
            x = layer(x)
        logits = self.head((x + first) * (self.scale if self.training else 0.5))
        return {"logits": logits, "loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}


class Stack(nn.Module):
    """Next to nothing but equal layers."""

    def __init__(self, layers, width):
        super().__init__()
        # With this the first layer, like the others, must find the gradient of its input.
        self.shift = nn.Parameter(torch.zeros(width))
        self.layers = nn.Sequential(*(Block(width) for _ in range(layers)))

    def forward(self, x):
        return self.layers(x + self.shift)[0, 0]


def tied(layers=4):
    torch.manual_seed(0)
    return Tied(layers)


def in_one_process(model, batch):
    """The loss, and the gradients by every name."""
    model = copy.deepcopy(model).train()
    loss = model(**batch)["loss"]
    loss.backward()
    return loss.detach(), {name: x.grad for name, x in model.named_parameters(remove_duplicate=False)}

"""Models at their real sizes, with random float32 weights. Each function gives a model and its inputs."""

import torch
import transformers

SMOLLM2 = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}


def _ids(batch, length):
    return torch.randint(1000, 2000, (batch, length))


def _padded(batch, length):
    return {"input_ids": _ids(batch, length), "attention_mask": torch.ones(batch, length).long()}


def distilbert():
    return transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig()), _padded(2, 128)


def bert(layers=12, batch=1, length=128):
    config = transformers.BertConfig(num_hidden_layers=layers, max_position_embeddings=max(512, length))
    return transformers.BertModel(config), _padded(batch, length)


def resnet():
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig())
    return model, {"pixel_values": torch.randn(1, 3, 224, 224)}


def prompt():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM2))
    return model, {"input_ids": _ids(1, 128), "use_cache": False}


def token():
    model, _ = prompt()
    cache = transformers.StaticCache(model.config, max_cache_len=256)
    model.eval()(input_ids=_ids(1, 128), past_key_values=cache)
    return model, {"input_ids": _ids(1, 1), "past_key_values": cache}


def matmul():
    return torch.nn.Linear(768, 3072, bias=False), {"input": torch.randn(128, 768)}

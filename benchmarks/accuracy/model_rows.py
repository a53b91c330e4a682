"""The measured models, on the meta device. AWS ran them in float32 with matmuls cast to bfloat16."""

import torch
import transformers
from torch import nn

import torch_neuronsim


def _encoder(model, config):
    def build(batch):
        return model(config), [torch.ones(batch, 128, dtype=torch.int32) for _ in range(2)]

    return build


def _classifier(make):
    return lambda batch: (make(), [torch.empty(batch, 3, 224, 224)])


def _resnet(**config):
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **config))


def _vgg11():
    layers, channels = [], 3
    for stage in ([64], [128], [256, 256], [512, 512], [512, 512]):
        for width in stage:
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()]
            channels = width
        layers.append(nn.MaxPool2d(2))
    head = nn.Linear(25088, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 1000)
    return nn.Sequential(*layers, nn.Flatten(), *head)


MODELS = {
    "bert-base": _encoder(transformers.BertModel, transformers.BertConfig()),
    "distilbert-base": _encoder(transformers.DistilBertModel, transformers.DistilBertConfig()),
    "roberta-base": _encoder(
        transformers.RobertaModel, transformers.RobertaConfig(max_position_embeddings=514)
    ),
    "resnet18": _classifier(
        lambda: _resnet(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    ),
    "resnet50": _classifier(_resnet),
    "vgg11": _classifier(_vgg11),
    "vit-base": _classifier(
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
    ),
}

# Reported apart: neither the timing model nor the passes were tuned against these.
HELD_OUT = ("roberta-base", "vit-base")


def summary(name, batch, target, **options):
    with torch.device("meta"):
        model, inputs = MODELS[name](batch)
    options = {"target": target, "auto_cast": "matmult", "fallback": "error"} | options
    return torch_neuronsim.estimate(model.eval(), inputs, options=options).summary()

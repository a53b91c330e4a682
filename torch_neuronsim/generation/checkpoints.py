"""Reads Hugging Face checkpoints, and writes quantised ones."""

import io
import json
from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import snapshot_download
from torch import Tensor

from ..compiler.quantization import quantize
from ..files import read_text, refuse_if_too_large, write_atomically
from .config import Folder
from .decoder import Decoder
from .projection import Projection

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def read_checkpoint(path: Folder) -> dict[str, Tensor]:
    """From one file, or from a folder of whole or indexed weights."""
    path = Path(path)
    if not path.is_dir():
        refuse_if_too_large(path)
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    for name in _WEIGHT_FILES:
        if (path / name).is_file():
            return read_checkpoint(path / name)
        if (index := path / f"{name}.index.json").is_file():
            files = set(json.loads(read_text(index))["weight_map"].values())
            return {key: x for file in sorted(files) for key, x in read_checkpoint(path / file).items()}
    raise FileNotFoundError(
        f"{path} has no weights: expected {' or '.join(_WEIGHT_FILES)}, or an index of them."
    )


def model_folder(name: Folder) -> Path:
    """A folder, or else a model of the Hugging Face Hub."""
    if Path(name).exists() or Path(name).is_absolute():
        return Path(name)
    return Path(snapshot_download(str(name), allow_patterns=["*.json", "model*.safetensors"]))


def by_decoder_names(checkpoint: dict[str, Tensor], decoder: Decoder) -> dict[str, Tensor]:
    """Without the prefix, and without what some checkpoints hold twice."""
    spare = ("rotary_emb.inv_freq", *(["lm_head.weight"] if decoder.embed_tokens is None else []))
    return {key.removeprefix("model."): x for key, x in checkpoint.items() if not key.endswith(spare)}


def write_quantized(checkpoint: dict[str, Tensor], decoder: Decoder, path: Path) -> None:
    """Each linear layer that the decoder holds as levels gets a `scale` beside its `weight`."""
    config, tensors = decoder.config, by_decoder_names(checkpoint, decoder)
    per_tensor = config.quantization_type == "per_tensor_symmetric"
    layers = (each for each in decoder.modules() if isinstance(each, Projection) and each.scale is not None)
    for name in (source.path for layer in layers for source in layer.sources):
        levels, scales = quantize(tensors[f"{name}.weight"].t(), config.quantization_dtype, per_tensor)
        tensors |= {f"{name}.weight": levels.t().contiguous(), f"{name}.scale": scales.float()[:, None]}
    tensors = {key if key.startswith("lm_head.") else f"model.{key}": x for key, x in tensors.items()}
    if path.suffix in (".pt", ".pth", ".bin") and not path.is_dir():
        torch.save(tensors, content := io.BytesIO())
        data = content.getvalue()
    else:
        path = path if path.suffix == ".safetensors" else path / _WEIGHT_FILES[0]
        data = safetensors.torch.save(tensors)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, data)

"""Reads Hugging Face checkpoints, and writes quantised ones."""

import io
import json
import pickle
from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import snapshot_download
from torch import Tensor

from ..compiler.quantization import quantize
from ..files import read_text, refuse_if_too_large, write_atomically
from ..machine.dtypes import e4m3_of
from ..machine.targets import Target
from .config import Folder
from .decoder import Decoder
from .projection import Projection

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def read_checkpoint(path: Folder) -> dict[str, Tensor]:
    """From one file, or from a folder of whole or indexed weights."""
    path = Path(path)
    if not path.is_dir():
        return _read_file(path)
    for name in _WEIGHT_FILES:
        if (path / name).is_file():
            return read_checkpoint(path / name)
        if (index := path / f"{name}.index.json").is_file():
            files = set(json.loads(read_text(index))["weight_map"].values())
            return {key: x for file in sorted(files) for key, x in read_checkpoint(path / file).items()}
    raise FileNotFoundError(
        f"{path} has no weights: expected {' or '.join(_WEIGHT_FILES)}, or an index of them."
    )


def _read_file(path: Path) -> dict[str, Tensor]:
    refuse_if_too_large(path)
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise ValueError(
            f"{path} cannot be read as weights. If it is damaged, fetch it again: {error}"
        ) from error


def model_folder(name: Folder) -> Path:
    """A folder, or else a model of the Hugging Face Hub, with its weights in one format alone."""
    if Path(name).exists() or Path(name).is_absolute():
        return Path(name)
    for file in _WEIGHT_FILES:
        folder = Path(snapshot_download(str(name), allow_patterns=["*.json", file.replace(".", "*.")]))
        if any(folder.glob(f"{file}*")):
            break
    return folder


def by_decoder_names(checkpoint: dict[str, Tensor], decoder: Decoder) -> dict[str, Tensor]:
    """Without the prefix, and without what some checkpoints hold twice."""
    tensors = {
        key.removeprefix("model.").replace(".weight_scale", ".scale"): x
        for key, x in checkpoint.items()
        if not key.endswith("rotary_emb.inv_freq")
    }
    for key, x in tensors.items():
        if key.endswith((".scale_inv", ".weight_g_idx")) or (key.endswith("zero_point") and x.float().any()):
            raise NotImplementedError(
                f"The checkpoint has {key}, and only symmetric scales for a tensor or a channel are supported. "
                "Quantise the plain model with save_quantized_state_dict()."
            )
    if decoder.embed_tokens is None and (head := tensors.pop("lm_head.weight", None)) is not None:
        table = tensors.setdefault("embed_tokens.weight", head)
        if not torch.equal(table, head.to(table.dtype)):
            raise ValueError(
                "The config has tie_word_embeddings, and the checkpoint's lm_head differs from its embedding. "
                "Set tie_word_embeddings to false in config.json, or as a keyword of the InferenceConfig."
            )
    return tensors


def check_e4m3_range(weights: dict[str, Tensor], target: Target) -> None:
    """Refuse levels, held as bytes, that this chip would read as Inf or NaN."""
    limit = e4m3_of(target.generation).largest
    for name, levels in weights.items():
        if levels.dtype is torch.uint8:
            largest = float((levels & 0x7F).max().view(torch.float8_e4m3fn))
            if not largest <= limit:
                raise ValueError(
                    f"The fp8 levels of {name} reach {largest:g}, and e4m3 ends at {limit:g} on {target.name}. "
                    "Quantise the plain model with save_quantized_state_dict(); only trn3 takes levels up to 448."
                )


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

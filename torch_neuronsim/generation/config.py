"""What a model is, and how it is to be served."""

import json
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import transformers

from ..compiler.quantization import LEVEL_DTYPES
from ..errors import suggest
from ..files import read_text, write_atomically
from .sampling import OnDeviceSamplingConfig

Folder = str | os.PathLike[str]

CONFIG_FILE = "neuron_config.json"
MODEL_TYPES = ("llama", "mistral", "qwen2")

_FORMAT = 1
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_CHOICES = {
    "padding_side": ("right", "left"),
    "quantization_dtype": tuple(LEVEL_DTYPES),
    "quantization_type": ("per_tensor_symmetric", "per_channel_symmetric"),
}
_COUNTS = ("tp_degree", "batch_size", "ctx_batch_size", "tkg_batch_size", "seq_len", "max_context_length")

_log = logging.getLogger(__name__)


class NeuronConfig:
    """docs/generation.md says what each option does."""

    def __init__(self, **kwargs: Any) -> None:
        take = kwargs.pop

        def take_or(name: str, default: Any) -> Any:
            return default if (given := take(name, None)) is None else given

        self.batch_size: int = take("batch_size", 1)
        self.seq_len: int = take("seq_len", 128)
        self.padding_side: str = take("padding_side", "right")
        self.max_context_length: int = take_or("max_context_length", self.seq_len)
        self.max_length: int = take_or("max_length", self.seq_len)
        self.n_positions: int = take_or("n_positions", self.seq_len)
        self.n_active_tokens: int = take_or("n_active_tokens", self.seq_len)
        self.max_new_tokens = take_or("max_new_tokens", self.seq_len - self.max_context_length) or None

        self.torch_dtype = _dtype(take("torch_dtype", torch.bfloat16))
        self.tp_degree: int = take("tp_degree", 1)
        self.target: str | None = take("target", None)
        self.logical_nc_config = _logical_cores(take("logical_nc_config", None))
        self.fused_qkv: bool = take("fused_qkv", False)
        self.sequence_parallel_enabled: bool = take("sequence_parallel_enabled", False)
        self.async_mode: bool = take("async_mode", False)
        self.skip_warmup: bool = take("skip_warmup", False)
        self.output_logits: bool = take("output_logits", False)
        self.on_cpu: bool = take("on_cpu", False)
        self.save_sharded_checkpoint: bool = take("save_sharded_checkpoint", False)

        self.enable_bucketing: bool = take("enable_bucketing", False)
        self.context_encoding_buckets = _sorted(take("context_encoding_buckets", None))
        self.token_generation_buckets = _sorted(take("token_generation_buckets", None))
        self.allow_input_truncation: bool = take("allow_input_truncation", False)

        self.is_continuous_batching: bool = take("is_continuous_batching", False)
        self.max_batch_size: int = take_or("max_batch_size", self.batch_size)
        self.ctx_batch_size: int = take_or("ctx_batch_size", self.batch_size)
        self.tkg_batch_size: int = take_or("tkg_batch_size", self.batch_size)

        sampling = take("on_device_sampling_config", None)
        self.on_device_sampling_config: OnDeviceSamplingConfig | None = (
            OnDeviceSamplingConfig(**sampling) if isinstance(sampling, dict) else sampling
        )

        self.speculation_length: int = take("speculation_length", 0)
        self.spec_batch_size: int = take_or("spec_batch_size", self.batch_size)
        self.enable_eagle_speculation: bool = take("enable_eagle_speculation", False)
        self.enable_fused_speculation = (
            take("enable_fused_speculation", False) or self.enable_eagle_speculation
        )
        self.is_medusa: bool = take("is_medusa", False)

        self.quantized: bool = take("quantized", False)
        self.quantized_checkpoints_path: Folder | None = take("quantized_checkpoints_path", None)
        self.quantization_dtype: str = take("quantization_dtype", "int8")
        self.quantization_type: str = take("quantization_type", "per_tensor_symmetric")
        self.modules_to_not_convert: list[str] | None = take("modules_to_not_convert", None)
        self.kv_cache_quant: bool = take("kv_cache_quant", False)

        self.is_block_kv_layout: bool = take("is_block_kv_layout", False)
        self.is_prefix_caching: bool = take("is_prefix_caching", False)
        self.pa_num_blocks: int = take_or("pa_num_blocks", self.batch_size)
        self.pa_block_size: int = take_or("pa_block_size", self.seq_len)
        self.prefix_buckets = _sorted(take("prefix_buckets", None))

        if kwargs:
            _log.warning("NeuronConfig ignores these unknown options: %s", ", ".join(kwargs))
        self._check()

    def _check(self) -> None:
        for name in _COUNTS:
            if type(count := getattr(self, name)) is not int or count < 1:
                raise ValueError(f"{name} is {count!r}. Give a whole number of 1 or more.")
        for name, choices in _CHOICES.items():
            if (choice := getattr(self, name)) not in choices:
                raise ValueError(f"{name} cannot be {choice!r}. {suggest(choice, choices)}")
        for name, sizes, limit in (
            ("max_context_length", [self.max_context_length], "max_length"),
            ("context_encoding_buckets", self.context_encoding_buckets, "max_context_length"),
            ("token_generation_buckets", self.token_generation_buckets, "max_length"),
        ):
            if sizes and sizes[-1] > (most := getattr(self, limit)):
                raise AssertionError(f"{name} reaches {sizes[-1]}, past {limit} ({most}). Raise {limit}.")
        if self.quantized and not self.quantized_checkpoints_path:
            raise AssertionError(
                "quantized=True needs quantized_checkpoints_path, where save_quantized_state_dict() writes."
            )


def compiler_args(config: NeuronConfig) -> list[str]:
    target = [f"--target={config.target}"] if config.target else []
    return ["--auto-cast=none", f"--lnc={config.logical_nc_config}", *target]


def _dtype(given: torch.dtype | str) -> torch.dtype:
    if (name := str(given).removeprefix("torch.")) not in _DTYPES:
        raise ValueError(f"torch_dtype cannot be {given!r}. {suggest(name, _DTYPES)}")
    return _DTYPES[name]


def _sorted(sizes: Sequence[int] | None) -> list[int] | None:
    if sizes and min(sizes) < 1:
        raise ValueError(f"The buckets are {list(sizes)}. Give lengths of 1 or more.")
    return sorted(set(sizes)) if sizes else None


def _logical_cores(given: int | None) -> int:
    ambient = os.environ.get("NEURON_LOGICAL_NC_CONFIG")
    if ambient and given not in (None, int(ambient)):
        _log.warning("NEURON_LOGICAL_NC_CONFIG=%s overrides logical_nc_config=%s.", ambient, given)
    return int(ambient or given or 1)


class InferenceConfig:
    """A `neuron_config`, and the model's own attributes: those that `load_config` sets, then the keywords."""

    def __init__(
        self, neuron_config: NeuronConfig, load_config: Callable[[Any], None] | None = None, **kwargs: Any
    ) -> None:
        self.neuron_config = neuron_config
        if load_config is not None:
            load_config(self)
        vars(self).update(kwargs)
        self.validate_config()

    def get_required_attributes(self) -> list[str]:
        return []

    def validate_config(self) -> None:
        if missing := [name for name in self.get_required_attributes() if not hasattr(self, name)]:
            raise AssertionError(
                f"The config lacks {', '.join(missing)}. Pass load_config=load_pretrained_config(model_path), "
                "or give each as a keyword."
            )

    @classmethod
    def get_neuron_config_cls(cls) -> type[NeuronConfig]:
        return NeuronConfig

    def to_json_string(self) -> str:
        return json.dumps({"format_version": _FORMAT, **vars(self)}, indent=2, default=_plain) + "\n"

    def save(self, model_path: Folder) -> None:
        Path(model_path).mkdir(parents=True, exist_ok=True)
        write_atomically(Path(model_path, CONFIG_FILE), self.to_json_string().encode())

    @classmethod
    def load(cls, model_path: Folder, **overrides: Any) -> Self:
        path = Path(model_path, CONFIG_FILE)
        try:
            fields = json.loads(read_text(path))
            version, options = fields.pop("format_version", _FORMAT), dict(fields.pop("neuron_config"))
        except FileNotFoundError:
            raise FileNotFoundError(f"There is no {path}. Give a folder that compile() wrote.") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a saved config ({error!r}). Compile the model again.") from None
        if version != _FORMAT:
            raise ValueError(f"{path} has format {version}, and this release reads {_FORMAT}. Upgrade it.")
        options |= {name: overrides.pop(name) for name in options if name in overrides}
        return cls(**{"neuron_config": cls.get_neuron_config_cls()(**options)} | fields | overrides)


def _plain(item: object) -> object:
    return vars(item) if isinstance(item, NeuronConfig | OnDeviceSamplingConfig) else str(item)


class DecoderInferenceConfig(InferenceConfig):
    """For Llama and the models that differ from it only in their settings."""

    model_type = "llama"

    def get_required_attributes(self) -> list[str]:
        return ["hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size"]

    def validate_config(self) -> None:
        if self.model_type not in MODEL_TYPES:
            raise ValueError(
                f"The architecture {self.model_type!r} is not supported for generation, which takes "
                f"{', '.join(MODEL_TYPES)}. Other models run under torch.compile(backend='neuronsim')."
            )
        super().validate_config()


def for_transformers(config: DecoderInferenceConfig) -> Any:
    """The library's own config, which fills in its defaults and reads older spellings."""
    fields = {name: x for name, x in vars(config).items() if name not in ("neuron_config", "model_type")}
    return transformers.AutoConfig.for_model(config.model_type, **json.loads(json.dumps(fields, default=str)))


class LlamaInferenceConfig(DecoderInferenceConfig):
    pass


class MistralInferenceConfig(DecoderInferenceConfig):
    model_type = "mistral"


class Qwen2InferenceConfig(DecoderInferenceConfig):
    model_type = "qwen2"


def load_pretrained_config(
    model_path_or_name: Folder | None = None, hf_config: Any = None
) -> Callable[[InferenceConfig], None]:
    """A `load_config` that reads a Hugging Face checkpoint's config, or takes one that is loaded already."""
    if (model_path_or_name is None) == (hf_config is None):
        raise ValueError("Give either a model's path or hf_config.")

    def load_config(config: InferenceConfig) -> None:
        source = hf_config or transformers.AutoConfig.from_pretrained(model_path_or_name)
        vars(config).update(source.to_dict())

    return load_config

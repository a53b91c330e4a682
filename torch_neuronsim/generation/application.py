"""A language model that is compiled, loaded and called, under AWS's names."""

import copy
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from ..parallel import NxDParallelState, shard_checkpoint
from ..serving import ModelBuilder, NxDModel
from . import checkpoints
from .config import (
    CONFIG_FILE,
    DecoderInferenceConfig,
    Folder,
    InferenceConfig,
    LlamaInferenceConfig,
    MistralInferenceConfig,
    NeuronConfig,
    Qwen2InferenceConfig,
    compiler_args,
    for_transformers,
    load_pretrained_config,
)
from .decoder import Decoder
from .dispatch import Dispatcher
from .families import CONTEXT_ENCODING_MODEL_TAG, SPECULATION_MODEL_TAG, TOKEN_GENERATION_MODEL_TAG, families
from .fitting import check_fit

_MODEL_FILE = "model.pt"
_UNSUPPORTED = ("enable_fused_speculation", "is_medusa", "is_block_kv_layout", "is_prefix_caching")
# Options that may differ between a compile and a load.
_HOST_OPTIONS = (
    "allow_input_truncation",
    "async_mode",
    "max_new_tokens",
    "padding_side",
    "quantized_checkpoints_path",
    "save_sharded_checkpoint",
    "skip_warmup",
)
# What the graphs hold of a model that the shapes of its weights would not betray.
_BAKED_ATTRIBUTES = (
    "hidden_act",
    "layer_types",
    "model_type",
    "num_attention_heads",
    "num_hidden_layers",
    "rms_norm_eps",
    "rope_parameters",
    "sliding_window",
    "tie_word_embeddings",
)


@dataclass
class CausalLMOutput(ModelOutput):
    """`logits` is [row, position, vocabulary]. `tokens` has one for each row, or several after several."""

    logits: Tensor | None = None
    tokens: Tensor | None = None


class NeuronBaseForCausalLM(nn.Module):
    _config_cls: type[DecoderInferenceConfig] = DecoderInferenceConfig

    def __init__(
        self,
        model_path: Folder,
        config: InferenceConfig | None = None,
        neuron_config: NeuronConfig | None = None,
    ) -> None:
        """Without a `config`, `model_path` is a compiled model, or a checkpoint that has a `neuron_config`."""
        super().__init__()
        is_compiled = Path(model_path, CONFIG_FILE).exists()
        if config is None and neuron_config and not is_compiled:
            config = self._config_cls(neuron_config, load_pretrained_config(model_path))
        elif config is None:
            config = self._config_cls.load(model_path)
        self.model_path = model_path
        if is_compiled and not Path(model_path, "config.json").exists():
            self.model_path = vars(config).get("_name_or_path") or model_path
        if neuron_config:
            config = copy.copy(config)
            config.neuron_config = neuron_config
        self.config, self.neuron_config = config, config.neuron_config
        self.hf_config = for_transformers(self._config_cls(**vars(self.config)))
        if asked := [name for name in _UNSUPPORTED if getattr(self.neuron_config, name)]:
            raise NotImplementedError(
                f"{asked[0]} is not supported. Leave it off; speculation works with speculation_length and "
                "a separate draft model."
            )
        found = families(self.neuron_config)
        self.context_encoding_model = found[CONTEXT_ENCODING_MODEL_TAG]
        self.token_generation_model = found[TOKEN_GENERATION_MODEL_TAG]
        self.speculation_model = found.get(SPECULATION_MODEL_TAG)
        self._compiled: dict[Path, NxDModel] = {}
        self._dispatcher: Dispatcher | None = None

    @classmethod
    def get_config_cls(cls) -> type[DecoderInferenceConfig]:
        return cls._config_cls

    @classmethod
    def get_neuron_config_cls(cls) -> type[NeuronConfig]:
        return NeuronConfig

    @classmethod
    def save_quantized_state_dict(cls, model_path: Folder, config: InferenceConfig) -> None:
        """Writes `quantized_checkpoints_path`: a folder, or a .safetensors or .pt file."""
        model, path = cls(model_path, config), config.neuron_config.quantized_checkpoints_path
        if not (config.neuron_config.quantized and path):
            raise ValueError("The config is not for a quantised model. Set quantized=True and its path.")
        with model._as_rank():
            decoder = Decoder(model.hf_config, model.neuron_config)
        checkpoints.write_quantized(model._plain_checkpoint(), decoder, Path(path))

    @property
    def is_loaded_to_neuron(self) -> bool:
        return self._dispatcher is not None

    def check_fit(self) -> None:
        """Raise `DoesNotFitError` if the weights and the cache exceed a rank's HBM."""
        check_fit(self.hf_config, self.neuron_config)

    def compile(self, compiled_model_path: Folder, debug: bool = False) -> None:
        """With `debug`, the compiler's work folder is kept in `compiled_model_path`."""
        config, folder = self.neuron_config, Path(compiled_model_path).absolute()
        self.check_fit()
        with self._as_rank(), tempfile.TemporaryDirectory() as scratch:
            builder = ModelBuilder(Decoder(self.hf_config, config))
            for family in families(config).values():
                for bucket in family.buckets:
                    builder.trace(kwargs=family.blank_inputs(bucket, config), tag=family.key(bucket))
            graphs = builder.compile(None, folder / "debug" if debug else scratch, compiler_args(config))
        folder.mkdir(parents=True, exist_ok=True)
        if config.save_sharded_checkpoint:
            self._sharded(folder / "weights")
        graphs.save(folder / _MODEL_FILE)
        saved, source = copy.copy(self.config), Path(self.model_path)
        vars(saved).update(model_type=self.hf_config.model_type)
        vars(saved).update(_name_or_path=str(source.absolute() if source.exists() else source))
        saved.save(folder)
        self._compiled = {folder: graphs}

    def load(self, compiled_model_path: Folder, skip_warmup: bool = False) -> None:
        """Every graph is made ready to run, so there is no warm-up to skip."""
        folder = Path(compiled_model_path).absolute()
        self._check_compiled_alike(folder)
        graphs = self._compiled.pop(folder, None) or NxDModel.load(folder / _MODEL_FILE)
        graphs.replace_weights(self._weights(folder))
        self._dispatcher = Dispatcher(graphs, self.neuron_config, self.hf_config.vocab_size)

    def load_weights(self, compiled_model_path: Folder) -> None:
        """Reads the weights again, and empties the cache."""
        if self._dispatcher is None:
            self.load(compiled_model_path)
        else:
            self._dispatcher.graphs.replace_weights(self._weights(Path(compiled_model_path)))

    def reset(self) -> None:
        """Nothing is left to do: a prompt starts its slot anew, and later positions are masked."""

    def reset_kv_cache(self) -> None:
        graphs = dispatcher_of(self).graphs
        assert graphs.state_initializer is not None
        for rank, zeros in enumerate(graphs.state_initializer()):
            for name, tensor in zeros.items():
                graphs.write_to_neuron_buffer(tensor, name, rank)

    def forward(
        self,
        input_ids: Tensor,
        seq_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        sampling_params: Tensor | None = None,
        **_: Any,
    ) -> CausalLMOutput:
        """Prompts, if the smallest position is 0. Otherwise the next tokens of the slots that `seq_ids` names."""
        if input_ids.dim() != 2 or (position_ids is not None and position_ids.shape != input_ids.shape):
            raise ValueError(
                f"input_ids has shape {list(input_ids.shape)}. Give [batch, tokens], and position_ids alike."
            )
        slots = torch.arange(len(input_ids)) if seq_ids is None else seq_ids.long()
        if position_ids is not None and position_ids.min() > 0:
            results = dispatcher_of(self).extend(input_ids, position_ids, slots, sampling_params)
        else:
            prompts = _prompts(input_ids, attention_mask, position_ids)
            results = dispatcher_of(self).encode(prompts, slots, sampling_params)
        tokens = results.get("tokens")
        return CausalLMOutput(results.get("logits"), None if tokens is None else tokens.squeeze(1))

    def _as_rank(self) -> NxDParallelState:
        return NxDParallelState(self.neuron_config.tp_degree, 0, self.neuron_config.tp_degree)

    def _plain_checkpoint(self) -> dict[str, Tensor]:
        return checkpoints.read_checkpoint(checkpoints.model_folder(self.model_path))

    def _weights(self, folder: Path) -> list[dict[str, Tensor]]:
        if not InferenceConfig.load(folder).neuron_config.save_sharded_checkpoint:
            return self._sharded()
        names = (f"tp{rank}_sharded_checkpoint.safetensors" for rank in range(self.neuron_config.tp_degree))
        return [checkpoints.read_checkpoint(folder / "weights" / name) for name in names]

    def _sharded(self, save_to: Path | None = None) -> list[dict[str, Tensor]]:
        config = self.neuron_config
        path = config.quantized_checkpoints_path if config.quantized else None
        if path and not Path(path).exists():
            raise FileNotFoundError(f"There is no {path}. Write it with save_quantized_state_dict().")
        whole = checkpoints.read_checkpoint(path) if path else self._plain_checkpoint()
        with self._as_rank():
            decoder = Decoder(self.hf_config, config)
            return shard_checkpoint(
                checkpoints.by_decoder_names(whole, decoder), decoder, serialize_path=save_to
            )

    def _graph_settings(self) -> dict[str, Any]:
        options = json.loads(self.config.to_json_string())["neuron_config"]
        of_model = {name: getattr(self.hf_config, name, None) for name in _BAKED_ATTRIBUTES}
        return {name: value for name, value in options.items() if name not in _HOST_OPTIONS} | of_model

    def _check_compiled_alike(self, folder: Path) -> None:
        now = self._graph_settings()
        for name, value in NeuronBaseForCausalLM(folder)._graph_settings().items():
            if now.get(name) != value:
                raise ValueError(
                    f"{folder} was compiled with {name}={value}, and this model has {now.get(name)}. Compile "
                    f"it again, or take its own config: {type(self).__name__}({str(folder)!r})."
                )


def dispatcher_of(model: NeuronBaseForCausalLM) -> Dispatcher:
    if model._dispatcher is None:
        raise RuntimeError("The model is not loaded. Call compile(path), then load(path).")
    return model._dispatcher


def _prompts(input_ids: Tensor, mask: Tensor | None, positions: Tensor | None) -> list[Tensor]:
    """Each row without its padding."""
    if positions is not None and input_ids.shape[1] == 1 and positions.max() > 0:
        raise ValueError(
            f"The positions {positions.flatten().tolist()} mix new prompts with later tokens. Send them apart."
        )
    if mask is None and positions is not None:
        return [row[: last + 1] for row, last in zip(input_ids, positions.amax(1), strict=True)]
    if mask is None:
        return list(input_ids)
    return [row[real.bool()] for row, real in zip(input_ids, mask[:, : input_ids.shape[1]], strict=True)]


class NeuronLlamaForCausalLM(NeuronBaseForCausalLM):
    _config_cls = LlamaInferenceConfig


class NeuronMistralForCausalLM(NeuronBaseForCausalLM):
    _config_cls = MistralInferenceConfig


class NeuronQwen2ForCausalLM(NeuronBaseForCausalLM):
    _config_cls = Qwen2InferenceConfig

"""Language models with a KV cache on the device, under the names of AWS's `neuronx_distributed_inference`."""

import importlib.util
from typing import Any

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError("Generation needs transformers: pip install 'torch-neuronsim[transformers]'")
if int((_version := importlib.import_module("transformers").__version__).partition(".")[0]) < 5:
    raise ImportError(
        f"Generation needs transformers 5 or later, not {_version}: pip install -U transformers"
    )

from .accuracy import (
    LogitMatchingValidationError,
    check_accuracy,
    check_accuracy_logits,
    check_accuracy_logits_v2,
    generate_expected_logits,
    get_generate_outputs,
    prepare_inputs_from_prompt,
)
from .adapter import HuggingFaceGenerationAdapter
from .application import (
    NeuronBaseForCausalLM,
    NeuronLlamaForCausalLM,
    NeuronMistralForCausalLM,
    NeuronQwen2ForCausalLM,
)
from .benchmark import benchmark_sampling
from .config import (
    InferenceConfig,
    LlamaInferenceConfig,
    MistralInferenceConfig,
    NeuronConfig,
    Qwen2InferenceConfig,
    load_pretrained_config,
)
from .estimate import estimate_generation
from .families import generate_buckets
from .sampling import OnDeviceSamplingConfig, prepare_sampling_params, validate_sampling_params

__all__ = [
    "HuggingFaceGenerationAdapter",
    "InferenceConfig",
    "LlamaInferenceConfig",
    "LogitMatchingValidationError",
    "MistralInferenceConfig",
    "NeuronBaseForCausalLM",
    "NeuronConfig",
    "NeuronLlamaForCausalLM",
    "NeuronMistralForCausalLM",
    "NeuronQwen2ForCausalLM",
    "OnDeviceSamplingConfig",
    "Qwen2InferenceConfig",
    "benchmark_sampling",
    "check_accuracy",
    "check_accuracy_logits",
    "check_accuracy_logits_v2",
    "estimate_generation",
    "generate_expected_logits",
    "get_generate_outputs",
    "load_pretrained_config",
    "prepare_inputs_from_prompt",
    "prepare_sampling_params",
]

_HOMES: dict[str, tuple[Any, ...]] = {
    "models.config": (NeuronConfig, InferenceConfig, OnDeviceSamplingConfig),
    "models.llama.modeling_llama": (NeuronLlamaForCausalLM, LlamaInferenceConfig),
    "models.mistral.modeling_mistral": (NeuronMistralForCausalLM, MistralInferenceConfig),
    "models.model_base": (NeuronBaseForCausalLM,),
    "models.qwen2.modeling_qwen2": (NeuronQwen2ForCausalLM, Qwen2InferenceConfig),
    "modules.autobucketing": (generate_buckets,),
    "modules.generation.sampling": (prepare_sampling_params, validate_sampling_params),
    "utils.accuracy": (
        check_accuracy,
        check_accuracy_logits,
        check_accuracy_logits_v2,
        generate_expected_logits,
        get_generate_outputs,
        prepare_inputs_from_prompt,
    ),
    "utils.benchmark": (benchmark_sampling,),
    "utils.exceptions": (LogitMatchingValidationError,),
    "utils.hf_adapter": (HuggingFaceGenerationAdapter, load_pretrained_config),
}
AWS_MODULES: dict[str, dict[str, object]] = {
    f"neuronx_distributed_inference.{home}": {item.__name__: item for item in items}
    for home, items in _HOMES.items()
}

"""`generate`, by Hugging Face's contract. Its own code reads the arguments, and ours runs the loop."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel, StopStringCriteria
from transformers.generation import GenerateDecoderOnlyOutput

from .application import CausalLMOutput, NeuronBaseForCausalLM
from .decoding import Guesser, Session, decode, look_up
from .dispatch import Results
from .sampling import prepare_sampling_params


class HuggingFaceGenerationAdapter(PreTrainedModel, GenerationMixin):
    def __init__(self, model: NeuronBaseForCausalLM) -> None:
        config = copy.deepcopy(model.hf_config)
        super().__init__(config)
        self.neuron_model, self.neuron_config = model, model.neuron_config
        try:
            self.generation_config = GenerationConfig.from_pretrained(model.model_path, local_files_only=True)
        except OSError:
            self.generation_config = GenerationConfig.from_model_config(config)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> CausalLMOutput:
        return self.neuron_model(input_ids, attention_mask=attention_mask, **kwargs)

    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: Any = None,
        *,
        assistant_model: Any = None,
        streamer: Any = None,
        sampling_params: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        def setting(name: str) -> Any:
            found = kwargs.get(name), getattr(generation_config, name, None)
            return next((each for each in found if each is not None), None)

        if (setting("num_beams") or 1) > 1:
            raise NotImplementedError("Beam search is not supported. Leave num_beams at 1.")
        tokenizer = kwargs.pop("tokenizer", None)
        if strings := setting("stop_strings"):
            # The library gives a loop of ours no tokenizer.
            criteria = [*(kwargs.get("stopping_criteria") or ()), StopStringCriteria(tokenizer, strings)]
            kwargs |= {"stop_strings": None, "stopping_criteria": criteria}
        has_limit = bool(setting("max_new_tokens") or setting("max_length"))
        request = functools.partial(_generate, assistant_model, streamer, sampling_params, has_limit)
        return super().generate(inputs, generation_config, custom_generate=request, **kwargs)


def _generate(
    assistant: Any,
    streamer: Any,
    params: Tensor | None,
    has_limit: bool,
    adapter: HuggingFaceGenerationAdapter,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    model, config, width = adapter.neuron_model, generation_config, input_ids.shape[1]
    input_ids, mask = input_ids.long(), model_kwargs.get("attention_mask")
    mask = torch.ones_like(input_ids) if mask is None else mask
    sampling = model.neuron_config.on_device_sampling_config
    if params is None and sampling and sampling.dynamic:
        settings = (config.top_k or -1, config.top_p, config.temperature) if config.do_sample else (1, 1, 1)
        params = prepare_sampling_params(len(input_ids), *settings)
    session, new_tokens = Session(model.dispatcher, input_ids, mask, params), config.max_length - width
    # A limit that the caller did not set yields to the cache's.
    new_tokens = new_tokens if has_limit else max(1, min(new_tokens, session.room))
    session.check_room(new_tokens)
    guesser, most_guesses = _guesser(model, assistant, config, input_ids, mask)

    def choose(sequences: Tensor, results: Results) -> tuple[Tensor, Tensor | None]:
        if "tokens" in results:
            return results["tokens"], results.get("logits")
        scores = logits_processor(sequences, results["logits"].clone())
        return scores.softmax(-1).multinomial(1)[:, 0] if config.do_sample else scores.argmax(-1), scores

    ends = config.eos_token_id
    pad = None if ends is None else next(x for x in (config.pad_token_id, ends) if x is not None)
    pad = None if pad is None else int(torch.as_tensor(pad).flatten()[0])
    kept: dict[str, list[Tensor]] = {
        name: [] for name in ("scores", "logits") if getattr(config, f"output_{name}")
    }
    sequences = input_ids
    if streamer is not None:
        streamer.put(input_ids)
    for step in decode(
        session, input_ids, width + new_tokens, choose, stopping_criteria, pad, guesser, most_guesses
    ):
        sequences = step.sequences
        for name, values in kept.items():
            values.append(getattr(step, name))
        if streamer is not None:
            streamer.put(sequences[:, -1])
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return sequences
    return GenerateDecoderOnlyOutput(sequences=sequences, **{name: tuple(x) for name, x in kept.items()})


def _guesser(
    model: NeuronBaseForCausalLM, assistant: Any, config: Any, ids: Tensor, mask: Tensor
) -> tuple[Guesser | None, int]:
    if assistant is None and not config.prompt_lookup_num_tokens:
        return None, 0
    if (most := model.neuron_config.speculation_length - 1) < 1:
        raise ValueError("The model cannot check guesses. Compile it with a speculation_length of 2 or more.")
    if assistant is None:
        return look_up, min(most, config.prompt_lookup_num_tokens)
    draft = getattr(assistant, "neuron_model", assistant)
    if not isinstance(draft, NeuronBaseForCausalLM) or draft is model:
        raise ValueError(
            "assistant_model needs a cache of its own. Compile and load a separate Neuron model."
        )
    if (theirs := draft.hf_config.vocab_size) != (ours := model.hf_config.vocab_size):
        raise ValueError(
            f"The draft has a vocabulary of {theirs}, and the model of {ours}. They must share one."
        )
    return Session(draft.dispatcher, ids, mask).guess, most

"""Compares a loaded model with its checkpoint, as transformers runs that on the CPU in float32."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from .adapter import HuggingFaceGenerationAdapter
from .application import NeuronBaseForCausalLM, dispatcher_of
from .decoding import Session

_PROMPT = "Hello, I am a language model, and I am here to"
# For the best so many logits, or None for all: the absolute tolerance and the relative one.
_TOLERANCES = {5: (1e-5, 0.01), 50: (1e-5, 0.02), 1000: (1e-5, 0.03), None: (1e-5, 0.05)}


class LogitMatchingValidationError(AssertionError):
    """`results` has, for each row, a dict for each token."""

    def __init__(self, message: str, results: Any = None) -> None:
        super().__init__(message)
        self.results = results


def check_accuracy(
    neuron_model: NeuronBaseForCausalLM,
    tokenizer: Any,
    generation_config: Any = None,
    expected_token_ids: Tensor | None = None,
    num_tokens_to_check: int | None = None,
    do_sample: bool = False,
    draft_model: NeuronBaseForCausalLM | None = None,
    prompt: str | None = None,
    *,
    input_ids: Tensor | None = None,
) -> None:
    """`expected_token_ids` start with the prompt. `num_tokens_to_check` counts the tokens after it."""
    ids = _prompt_ids(neuron_model, tokenizer, prompt, input_ids)
    width = ids.shape[1]
    given = None if expected_token_ids is None else expected_token_ids.shape[1] - width
    settings = {
        "attention_mask": torch.ones_like(ids),
        "generation_config": generation_config,
        "do_sample": do_sample,
        "max_new_tokens": _count(neuron_model, ids, num_tokens_to_check, given),
    }
    if expected_token_ids is None:
        with torch.random.fork_rng(devices=[]):
            expected_token_ids = _on_cpu(neuron_model).generate(ids, **settings)
    expected = expected_token_ids[:, : width + settings["max_new_tokens"]].expand(len(ids), -1)
    actual = HuggingFaceGenerationAdapter(neuron_model).generate(ids, assistant_model=draft_model, **settings)
    if not torch.equal(actual, expected):
        raise AssertionError(
            f"The tokens differ.\n  expected {expected.tolist()}\n  got      {actual.tolist()}\n"
            "In 16 bits, close logits may swap places: check_accuracy_logits allows for that."
        )


def check_accuracy_logits(
    neuron_model: NeuronBaseForCausalLM,
    tokenizer: Any = None,
    generation_config: Any = None,
    prompt: str | None = None,
    expected_logits: Tensor | None = None,
    divergence_difference_tol: float = 0.001,
    tol_map: Mapping[int | None, tuple[float, float]] | None = None,
    num_tokens_to_check: int | None = None,
    *,
    input_ids: Tensor | None = None,
) -> list[list[dict[str, Any]]]:
    """`expected_logits` is [token, row, vocabulary]. The model always goes on from the expected token.

    The logits are compared before any processing, so `generation_config` has no effect.
    """
    config = neuron_model.neuron_config
    if config.on_device_sampling_config and not config.output_logits:
        raise AssertionError("With on-device sampling the model gives no logits. Set output_logits=True.")
    ids = _prompt_ids(neuron_model, tokenizer, prompt, input_ids)
    count = _count(
        neuron_model, ids, num_tokens_to_check, None if expected_logits is None else len(expected_logits)
    )
    if expected_logits is None:
        expected_logits = _greedy_logits(_on_cpu(neuron_model), ids, count)
    session = Session(dispatcher_of(neuron_model), ids, torch.ones_like(ids))
    tolerances = {**_TOLERANCES, **(tol_map or {})}
    results: list[list[dict[str, Any]]] = [[] for _ in ids]
    for expected in expected_logits[:count].float().expand(-1, len(ids), -1):
        actual = session.read(ids)["logits"][:, -1]
        for row, found in enumerate(results):
            found.append(_compared(expected[row], actual[row], tolerances, divergence_difference_tol))
        ids = torch.cat([ids, expected.argmax(-1, keepdim=True)], 1)
    faults = [
        f"\n  row {row}, token {place}: {fault}"
        for row, found in enumerate(results)
        for place, result in enumerate(found)
        for fault in result["faults"]
    ]
    if faults:
        raise LogitMatchingValidationError(
            f"The logits differ in {len(faults)} checks:{''.join(faults[:8])}", results
        )
    return results


def _compared(
    expected: Tensor, actual: Tensor, tolerances: Mapping[int | None, tuple[float, float]], most_behind: float
) -> dict[str, Any]:
    """An error is relative to the largest of the expected logits that are compared."""
    best_first = expected.argsort(descending=True)[: int(expected.isfinite().sum())]
    behind, errors, faults = float(actual.max() - actual[best_first[0]]), {}, []
    if not behind <= most_behind:
        faults.append(f"the expected token is {behind:.3g} behind the best, and {most_behind:g} is allowed")
    for count, (absolute, relative) in tolerances.items():
        top = best_first[:count]
        excess = max(float((actual - expected)[top].abs().max()) - absolute, 0)
        errors[count] = float(excess / expected[top].abs().max())
        if not errors[count] <= relative:
            faults.append(f"the top {len(top)} are off by {errors[count]:.3g}, and {relative:g} is allowed")
    return {
        "passed": not faults,
        "divergence": behind > 0,
        "divergence_difference": behind,
        "error_map": errors,
        "faults": faults,
    }


def _prompt_ids(
    model: NeuronBaseForCausalLM, tokenizer: Any, prompt: str | None, ids: Tensor | None
) -> Tensor:
    if ids is not None:
        return ids
    if tokenizer is None:
        raise ValueError("There is no prompt to check with. Give a tokenizer, or input_ids.")
    return tokenizer([prompt or _PROMPT] * model.neuron_config.batch_size, return_tensors="pt").input_ids


def _count(model: NeuronBaseForCausalLM, ids: Tensor, *limits: int | None) -> int:
    room = dispatcher_of(model).room - dispatcher_of(model).prompt_length(ids.shape[1])
    if (count := min(limit for limit in (room, *limits) if limit is not None)) < 1:
        raise AssertionError(f"There is no token to check after the prompt's {ids.shape[1]}.")
    return count


def _on_cpu(model: NeuronBaseForCausalLM) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(model.model_path, dtype=torch.float32)


def _greedy_logits(model: Any, ids: Tensor, count: int) -> Tensor:
    """With none of the checkpoint's own settings, such as a token that ends the text."""
    model.generation_config = transformers.GenerationConfig(output_logits=True, return_dict_in_generate=True)
    return torch.stack(model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count).logits)

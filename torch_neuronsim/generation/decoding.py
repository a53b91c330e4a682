"""The loop that makes tokens. Plain decoding is speculation with no guesses."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .dispatch import Dispatcher, Results

# From the sequences so far and the most tokens wanted, guesses at the next ones: [row, guess].
Guesser = Callable[[Tensor, int], Tensor]

_LONGEST_NGRAM = 2


class Session:
    """Keeps a model's cache in step with sequences that grow on the right, and may be cut back."""

    def __init__(
        self, dispatcher: Dispatcher, ids: Tensor, mask: Tensor, params: Tensor | None = None
    ) -> None:
        self._dispatcher, self._params, self._slots = dispatcher, params, torch.arange(len(ids))
        self._prompts = [row[real] for row, real in zip(ids, mask.bool(), strict=True)]
        self._lengths = torch.tensor([dispatcher.prompt_length(len(prompt)) for prompt in self._prompts])
        self._width = ids.shape[1]
        # The tokens after the prompts that the cache holds, once it holds those.
        self._cached: Tensor | None = None

    @property
    def room(self) -> int:
        """How many new tokens the cache has room for."""
        return self._dispatcher.room - int(self._lengths.max())

    def check_room(self, new_tokens: int) -> None:
        remedy = f"Set max_new_tokens={self.room}" if self.room > 0 else "Shorten the prompt"
        self._dispatcher.check_room(int(self._lengths.max()) + new_tokens, remedy)

    def read(self, sequences: Tensor) -> Results:
        """The results of the columns that the cache lacks, which end with the last."""
        new = sequences[:, self._width :]
        if self._cached is None:
            results = self._dispatcher.encode(self._prompts, self._slots, self._params)
            self._cached = new[:, :0]
            if not new.shape[1]:
                return results
        shared = min(self._cached.shape[1], new.shape[1] - 1)
        start = _agreement(self._cached[:, :shared], new[:, :shared])
        self._cached, positions = new, self._lengths[:, None] + torch.arange(start, new.shape[1])
        return self._dispatcher.extend(new[:, start:], positions, self._slots, self._params)

    def guess(self, sequences: Tensor, count: int) -> Tensor:
        """The model's own next tokens."""
        known = sequences.shape[1]
        for _ in range(min(count, self.room - known + self._width)):
            results = self.read(sequences)
            best = results["tokens"][:, -1] if "tokens" in results else results["logits"][:, -1].argmax(-1)
            sequences = torch.cat([sequences, best[:, None]], 1)
        return sequences[:, known:]


def look_up(sequences: Tensor, count: int) -> Tensor:
    """What followed the last time that each sequence ended as it does now."""

    def continuation(row: Tensor) -> Tensor:
        for size in range(min(_LONGEST_NGRAM, len(row) - 1), 0, -1):
            if len(starts := (row[:-1].unfold(0, size, 1) == row[-size:]).all(1).nonzero()):
                return row[int(starts[-1]) + size :][:count]
        return row[:0]

    return torch.nn.utils.rnn.pad_sequence(list(map(continuation, sequences)), batch_first=True)


def _agreement(first: Tensor, second: Tensor) -> int:
    """How many leading columns are equal."""
    return int((first == second).all(0).cumprod(0).sum())


class Chosen(NamedTuple):
    """The sequences with one more token, and what that was chosen from, before and after processing."""

    sequences: Tensor
    logits: Tensor | None
    scores: Tensor | None


def decode(
    session: Session,
    sequences: Tensor,
    new_tokens: int,
    choose: Callable[[Tensor, Results], tuple[Tensor, Tensor | None]],
    is_finished: Callable[[Tensor, Tensor | None], Tensor],
    pad: int | None,
    guesser: Guesser | None = None,
    most_guesses: int = 0,
) -> Iterator[Chosen]:
    """The target chooses every token itself. A guess that equals its choice only spares it a pass.

    So greedy output is the target's own, and sampled output has its distribution.
    """
    finished, width = torch.zeros(len(sequences), dtype=torch.bool), sequences.shape[1]
    max_length = width + new_tokens
    while sequences.shape[1] < max_length:
        count = min(most_guesses, max_length - sequences.shape[1] - 1) if sequences.shape[1] > width else 0
        guesses = guesser(sequences, count) if guesser and count else sequences[:, :0]
        results = session.read(torch.cat([sequences, guesses], 1))
        for column in range(-guesses.shape[1] - 1, 0):
            here = {name: x[:, column] for name, x in results.items()}
            tokens, scores = choose(sequences, here)
            tokens = tokens if pad is None else tokens.masked_fill(finished, pad)
            sequences = torch.cat([sequences, tokens[:, None]], 1)
            yield Chosen(sequences, here.get("logits"), scores)
            finished |= is_finished(sequences, scores)
            if finished.all():
                return
            if column < -1 and not (finished | (tokens == guesses[:, column + 1])).all():
                break

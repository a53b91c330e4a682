"""A model of several buckets, with the weights and state of each of its ranks."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from ..aot import container
from ..aot.aliasing import overlap
from ..aot.executable import Executable
from ..aot.specs import Checkpoints, Tensors, copy_as
from ..distributed import processes
from ..errors import suggest
from ..runtime.ranks import run_ranks
from . import saved, script, sharing
from .artifacts import CompilationArtifacts, Hlo, LayoutTransformerArtifacts, Metaneff, TraceArtifacts
from .buckets import Bucket, route
from .memory import FixedState, Inventory, StateInitializer
from .pending import CallQueue, PendingTensor
from .signature import ModelParamInfo, by_name
from .units import read_layout

_MODES = ("default", "ranked", "ranked_to_cpu", "async")


class BaseNxDModel(torch.nn.Module, ABC):
    """What a runtime for compiled buckets offers."""

    @abstractmethod
    def add(
        self, key: str, trace_artifacts: TraceArtifacts, compilation_artifacts: CompilationArtifacts
    ) -> Self: ...

    @abstractmethod
    def set_weights(self, sharded_checkpoint: Checkpoints) -> None: ...

    @abstractmethod
    def to_neuron(self) -> None: ...

    @abstractmethod
    def forward(self, *args: Any, **kwargs: Any) -> Any: ...


class _Loaded(NamedTuple):
    executables: dict[str, Executable]
    states: list[Tensors]


class NxDModel(BaseNxDModel):
    def __init__(
        self,
        world_size: int,
        start_rank: int | None = None,
        local_ranks_size: int | None = None,
        state_initializer: Callable[[], Checkpoints] | None = None,
        layout_transformer: LayoutTransformerArtifacts | None = None,
    ) -> None:
        super().__init__()
        self._ranks = _local_ranks(world_size, start_rank, local_ranks_size)
        self.world_size, self.start_rank, self.local_ranks_size = (
            world_size,
            self._ranks.start,
            len(self._ranks),
        )
        self.state_initializer = state_initializer
        self._default_initializer: StateInitializer | None = None
        self.layout_transformer = layout_transformer
        self.model_params: list[ModelParamInfo] = []
        self._as_stored = read_layout(layout_transformer) if layout_transformer else set()
        self._buckets: dict[str, Bucket] = {}
        self._inventory = Inventory()
        self._weights: list[Tensors] = [{} for _ in self._ranks]
        self._are_weights_checked = False
        self._loaded: _Loaded | None = None
        self._queue = CallQueue()
        self._hosts: dict[int, int] = {}

    @property
    def loaded_on_neuron(self) -> bool:
        return self._loaded is not None

    @property
    def _has_own_initializer(self) -> bool:
        return self.state_initializer not in (None, self._default_initializer)

    def add(
        self, key: str, trace_artifacts: TraceArtifacts, compilation_artifacts: CompilationArtifacts
    ) -> Self:
        if self._buckets and list(trace_artifacts.model_params) != self.model_params:
            raise AssertionError(
                f"Bucket {key!r} has the parameters {trace_artifacts.model_params}, and the model's buckets "
                f"have {self.model_params}. All must have one signature."
            )
        if self._loaded:
            raise ValueError(f"Bucket {key!r} cannot be added to a loaded model. Add it before to_neuron().")
        executable = compilation_artifacts._executable or Executable.from_bytes(
            compilation_artifacts.get_neff_bytes(), str(compilation_artifacts.neff_filepath)
        )
        hlo = trace_artifacts.hlo
        if executable.captured is not hlo.captured and Hlo(executable.captured) != hlo:
            raise ValueError(f"The compilation artefacts of {key!r} were made from another trace.")
        self._include({key: Bucket(hlo, trace_artifacts.metaneff, executable)})
        self.model_params = list(trace_artifacts.model_params)
        return self

    def get_available_keys(self) -> set[str]:
        return set(self._buckets)

    def get_neff(self, key: str) -> bytes:
        return self._bucket(key).executable.to_bytes()

    def get_metaneff(self, key: str) -> Metaneff:
        return self._bucket(key).metaneff

    def get_hlo(self, key: str) -> Hlo:
        return self._bucket(key).hlo

    def set_weights(self, sharded_checkpoint: Checkpoints) -> None:
        """Takes a dict for each rank, and copies its tensors."""
        if self._loaded:
            raise ValueError("The model is already loaded. Use replace_weights() to change its weights.")
        self._weights, self._are_weights_checked = self._copied(sharded_checkpoint), True

    def to_neuron(self) -> None:
        with self._queue.idle():
            if self._loaded:
                return
            if not self._buckets:
                raise RuntimeError("The model has no buckets. Call add() before to_neuron().")
            # The check of size comes first, so that it can be had without the weights.
            executables = self._executables()
            self._loaded = _Loaded(executables, self._new_state(self._complete_weights()))

    def replace_weights(self, sharded_checkpoint: Checkpoints) -> None:
        """Loads the model again, which resets its state. If that fails, nothing has changed."""
        weights = self._copied(sharded_checkpoint)
        with self._queue.idle():
            executables = self._loaded.executables if self._loaded else self._executables()
            self._weights, self._loaded = weights, _Loaded(executables, self._new_state(weights))
            self._are_weights_checked = True

    def read_from_neuron_buffer(self, buffer_key: str, rank: int) -> torch.Tensor:
        with self._queue.idle():
            return self._find(buffer_key, rank)[2].clone()

    def write_to_neuron_buffer(self, tensor: torch.Tensor, buffer_key: str, rank: int) -> None:
        with self._queue.idle():
            table, name, held = self._find(buffer_key, rank)
            if tensor.shape != held.shape:
                raise KeyError(
                    f"{buffer_key} has shape {list(held.shape)}, and the tensor has {list(tensor.shape)}."
                )
            if table is self._weights[rank]:
                table[name] = copy_as(tensor, held.dtype)
            else:
                held.copy_(tensor.detach())

    def forward(
        self, *args: Any, model_name: str | None = None, forward_mode: str = "default", **kwargs: Any
    ) -> Any:
        """Rank 0's outputs or, in the other modes, which take a list for each input, `[output][rank]`."""
        if not self._loaded:
            raise RuntimeError("The model is not loaded. Call set_weights() and to_neuron() first.")
        if forward_mode not in _MODES:
            raise AssertionError(f"Unknown forward_mode {forward_mode!r}. {suggest(forward_mode, _MODES)}")
        named = by_name([each.param_name for each in self.model_params], args, kwargs, AssertionError)
        given = {name: self._by_rank(name, x, forward_mode) for name, x in named.items() if x is not None}
        key = route(self._buckets, {name: ranks[0] for name, ranks in given.items()}, model_name)
        bucket = self._buckets[key]
        if (remote := bucket.remote_ranks(self._ranks, self.world_size)) and not self._hosts:
            self._hosts = self._find_hosts(remote)
        inputs = [bucket.converted(own) for own in zip(*given.values(), strict=True)]
        if forward_mode == "async":
            return self._queued(key, inputs)
        for n in bucket.graph.written_inputs:
            # Ranks that were given one tensor would each write to it.
            for rank, own in enumerate(inputs):
                if any(overlap(own[n], earlier[n]) for earlier in inputs[:rank]):
                    own[n] = own[n].clone()
        with self._queue.idle():
            outputs = self._run(key, inputs)
        if forward_mode == "default":
            return bucket.graph.unflatten(outputs[0])
        return [list(ranks) for ranks in zip(*outputs, strict=True)]

    def save(self, path_to_save: str | os.PathLike[str], save_weights: bool = False) -> None:
        """Writes one TorchScript file. The state is not saved."""
        if save_weights:
            # TorchScript would bury this error in its own.
            self._complete_weights()
        container.save({Path(path_to_save): script.Handle(self, save_weights).module()})

    @classmethod
    def load(
        cls,
        path_to_model: str | os.PathLike[str],
        start_rank: int | None = None,
        local_ranks_size: int | None = None,
    ) -> Self:
        """Runs none of the file's code. A model that was saved with its weights comes back loaded."""
        contents = saved.Contents.from_bytes(container.read_payload(path_to_model), str(path_to_model))
        return cls._from_contents(contents, start_rank, local_ranks_size)

    def _contents(self, with_weights: bool) -> saved.Contents:
        with self._queue.idle():
            weights = self._complete_weights() if with_weights else None
            initial = list(map(dict, self._initial_state())) if self._has_own_initializer else None
        ranks = self.world_size, self.start_rank, self.local_ranks_size
        return saved.Contents(*ranks, self.model_params, self._buckets, self._as_stored, weights, initial)

    @classmethod
    def _from_contents(
        cls, contents: saved.Contents, start: int | None = None, size: int | None = None
    ) -> Self:
        if start is None and size is None:
            start, size = contents.start_rank, contents.local_ranks_size
        ranks = _local_ranks(contents.world_size, start, size)
        weights, initial = contents.of_ranks(ranks)
        model = cls(contents.world_size, ranks.start, len(ranks), FixedState(initial) if initial else None)
        model.model_params, model._as_stored = contents.parameters, contents.as_stored
        model._include(contents.buckets)
        if weights is not None:
            model.replace_weights(weights)
        return model

    def _include(self, buckets: Mapping[str, Bucket]) -> None:
        self._inventory = Inventory.of({**self._buckets, **buckets})
        self._buckets.update(buckets)
        self._are_weights_checked = False
        if (state := self._inventory.state) and not self._has_own_initializer:
            shapes = {name: list(spec.shape) for name, spec in state.items()}
            dtypes = {name: spec.dtype for name, spec in state.items()}
            self._default_initializer = StateInitializer(shapes, dtypes, self.local_ranks_size)
            self.state_initializer = self._default_initializer

    def _bucket(self, key: str) -> Bucket:
        if key not in self._buckets:
            raise KeyError(f"The model has no bucket {key!r}. {suggest(key, self._buckets)}")
        return self._buckets[key]

    def _copied(self, checkpoints: Checkpoints) -> list[Tensors]:
        if not isinstance(checkpoints, Sequence) or not all(isinstance(c, Mapping) for c in checkpoints):
            raise ValueError(
                "The weights must be a list with a dict for each rank, even if there is one rank."
            )
        if len(checkpoints) == self.world_size:
            checkpoints = [checkpoints[rank] for rank in self._ranks]
        if len(checkpoints) != self.local_ranks_size:
            raise ValueError(
                f"The checkpoint has {len(checkpoints)} shards, and the model has {self.local_ranks_size} "
                "local ranks. Use shard_checkpoint under the parallel state that the model was traced in."
            )
        return self._inventory.copy_weights(checkpoints, self._own_state_names())

    def _complete_weights(self) -> list[Tensors]:
        """Buckets may have been added since the weights were set, or the weights may never have been."""
        if not self._are_weights_checked:
            try:
                self._weights = self._copied(self._weights)
            except ValueError as error:
                raise RuntimeError(f"{error}\nCall set_weights() with all of the model's weights.") from None
            self._are_weights_checked = True
        return [dict(own) for own in self._weights]

    def _initial_state(self) -> Checkpoints:
        if self.state_initializer is None or not self._has_own_initializer:
            return [{} for _ in self._ranks]
        return self.state_initializer()

    def _own_state_names(self) -> set[str]:
        """A script's initializer may make state of a buffer that no bucket writes."""
        return set(getattr(self.state_initializer, "shapes", ())) if self._has_own_initializer else set()

    def _new_state(self, weights: Sequence[Tensors]) -> list[Tensors]:
        with torch.inference_mode(False):
            return self._inventory.new_state(self._initial_state(), weights)

    def _executables(self) -> dict[str, Executable]:
        as_stored = self._as_stored | self._inventory.state.keys()
        executables = {
            key: sharing.reading_as_stored(each.executable, as_stored) for key, each in self._buckets.items()
        }
        sharing.check_buckets_fit(list(executables.values()), self._inventory.state.values())
        return executables

    def _find(self, key: str, rank: int) -> tuple[Tensors, str, torch.Tensor]:
        """The table that a write goes to, the name in it, and the tensor's present value."""
        if not self._loaded:
            raise AssertionError("The model is not loaded. Call to_neuron() before using its buffers.")
        if not 0 <= rank < self.local_ranks_size:
            raise IndexError(f"The rank is {rank}, and the local ranks are 0 to {self.local_ranks_size - 1}.")
        name, state, weights = self._inventory.own_name(key), self._loaded.states[rank], self._weights[rank]
        held = self._inventory.constants | weights | state
        if name not in held:
            raise KeyError(f"The model has no state or weight {key!r}. {suggest(key, held)}")
        return state if name in state else weights, name, held[name]

    def _by_rank(self, name: str, given: Any, mode: str) -> list[torch.Tensor]:
        count = self.local_ranks_size
        if mode == "default":
            if not isinstance(given, torch.Tensor):
                raise TypeError(
                    f"Input {name!r} must be a tensor, not a {type(given).__name__}. "
                    "To give each rank its own, pass forward_mode='ranked'."
                )
            return [given.cpu()] * count
        is_list = isinstance(given, list | tuple) and all(isinstance(x, torch.Tensor) for x in given)
        if not is_list or len(given) != count or len({x.shape for x in given}) > 1:
            raise ValueError(
                f"In mode {mode!r}, input {name!r} must be a list of {count} tensors of one shape."
            )
        return [x.cpu() for x in given]

    def _find_hosts(self, remote: list[int]) -> dict[int, int]:
        if not processes.join():
            raise RuntimeError(
                f"The model's collectives need ranks {remote}, which are not in this process. Start a process for "
                "each share of the ranks with torchrun, or leave out start_rank and local_ranks_size."
            )
        return processes.find_hosts(self._ranks, self.world_size)

    def _run(self, key: str, inputs: Sequence[Sequence[torch.Tensor]]) -> list[list[torch.Tensor]]:
        assert self._loaded is not None
        executable, states = self._loaded.executables[key], self._loaded.states

        def run(rank: int) -> list[torch.Tensor]:
            local = rank - self.start_rank
            return executable.run(self._weights[local], states[local], inputs[local])

        return run_ranks(run, self._ranks, self._hosts)

    def _queued(self, key: str, inputs: Sequence[Sequence[torch.Tensor]]) -> list[list[PendingTensor]]:
        graph = self._buckets[key].graph
        if graph.written_inputs:
            raise RuntimeError(
                f"The model writes to its input {graph.inputs[graph.written_inputs[0]].name!r}, and an "
                "asynchronous call works on a copy. Clone that input in the model, or use another forward_mode."
            )
        # The caller may write to its inputs before the call has run.
        copies = [[x.detach().clone() for x in own] for own in inputs]
        call = self._queue.submit(lambda: self._run(key, copies))
        count = graph.output_count
        return [[PendingTensor.of(call, n, rank) for rank in range(len(copies))] for n in range(count)]


def _local_ranks(world_size: int, start: int | None, size: int | None) -> range:
    if start is not None and size is None:
        raise AssertionError("start_rank needs local_ranks_size beside it.")
    if start is None and size not in (None, world_size):
        raise AssertionError(
            f"local_ranks_size is {size} of {world_size} ranks, so start_rank is needed too."
        )
    start, size = start or 0, world_size if size is None else size
    if not 0 <= start < start + size <= world_size:
        raise AssertionError(f"A world of {world_size} ranks has no {size} local ranks from rank {start} on.")
    return range(start, start + size)


def _read(data: bytes, name: str) -> script.Handle:
    contents = saved.Contents.from_bytes(data, name)
    return script.Handle(NxDModel._from_contents(contents), contents.weights is not None)


container.READERS[saved.KIND] = _read

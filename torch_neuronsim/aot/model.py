"""`LoadedModel`: a compiled model with its weights and state, on the cores of this process's ranks."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import torch

from ..distributed import processes
from ..errors import suggest
from ..machine.targets import Target
from ..runtime import cores, events
from ..runtime.fit import Footprint, check_fits
from ..runtime.ranks import run_ranks
from . import padding
from .aliasing import overlap
from .buckets import Bucket
from .call_queue import CallQueue, PendingTensor
from .executable import Executable, joint_footprint
from .inventory import Inventory
from .specs import Checkpoints, Spec, Tensors, copy_as, states_in

# A list of tensors for each local rank.
ByRank = Sequence[Sequence[torch.Tensor]]


class LoadedModel:
    """Buckets share the weights and state of each rank. All are copies, which nothing outside can reach."""

    def __init__(self, ranks: range = range(1), world_size: int = 1) -> None:
        self.ranks, self.world_size = ranks, world_size
        self.buckets: dict[str, Bucket] = {}
        self.inventory = Inventory()
        self.weights: list[Tensors] = [{} for _ in ranks]
        self.state: list[Tensors] = [{} for _ in ranks]
        # The weights that no bucket may keep a rearranged copy of.
        self.as_stored: set[str] = set()
        # If not, each call uploads them.
        self.weights_are_resident = True
        self.queue = CallQueue()
        # For each bucket, the weights on which it disagrees with an earlier one.
        self._own_weights: dict[str, Tensors] = {}
        self._are_weights_checked = False
        self._executables: dict[str, Executable] = {}
        self._loading: Future[None] | None = None
        self._hosts: dict[int, int] = {}
        # The ways of padding and splitting that were found to keep a bucket's results.
        self._passed_checks: set[Hashable] = set()
        self._check_lock = threading.Lock()

    @classmethod
    def of_one_rank(
        cls, executables: Sequence[Executable], weights: Sequence[Tensors], state: Tensors
    ) -> Self:
        """Buckets that were traced apart, each with weights of its own. Their keys are "0", "1" and so on."""
        model = cls()
        model.buckets = {str(index): Bucket(each) for index, each in enumerate(executables)}
        model.replace_by_bucket(weights, state)
        return model

    def add(self, buckets: Mapping[str, Bucket]) -> None:
        """Add buckets that were traced from one module."""
        self.inventory = Inventory.of({**self.buckets, **buckets})
        self.buckets.update(buckets)
        self._are_weights_checked, self._executables = False, {}

    @property
    def target(self) -> Target:
        return next(iter(self.buckets.values())).executable.target

    # Weights and state

    def weights_of(self, key: str, rank: int = 0) -> Tensors:
        held = self.weights[rank] | self._own_weights.get(key, {})
        return {
            spec.name: x for spec in self.buckets[key].graph.weights if (x := spec.find(held)) is not None
        }

    def copy_shards(self, shards: Checkpoints, optional: Collection[str]) -> list[Tensors]:
        """The local ranks' weights, from a checkpoint for each local rank or for each in the world.

        A checkpoint may leave out the names in `optional`.
        """
        if not isinstance(shards, Sequence) or not all(isinstance(each, Mapping) for each in shards):
            raise ValueError(
                "The weights must be a list with a dict for each rank, even if there is one rank."
            )
        if len(shards) == self.world_size:
            shards = [shards[rank] for rank in self.ranks]
        if len(shards) != len(self.ranks):
            raise ValueError(
                f"The checkpoint has {len(shards)} shards, and the model has {len(self.ranks)} "
                "local ranks. Use shard_checkpoint under the parallel state that the model was traced in."
            )
        return self.inventory.copy_weights(shards, optional)

    def set_weights(self, weights: list[Tensors]) -> None:
        self.weights, self._are_weights_checked = weights, True

    def complete_weights(self, optional: Collection[str]) -> list[Tensors]:
        """Buckets may have been added since the weights were set, or the weights may never have been."""
        if not self._are_weights_checked:
            try:
                self.set_weights(self.copy_shards(self.weights, optional))
            except ValueError as error:
                raise RuntimeError(f"{error}\nCall set_weights() with all of the model's weights.") from None
        return [dict(own) for own in self.weights]

    def copy_by_bucket(self, checkpoint: Mapping[str, torch.Tensor]) -> list[Tensors]:
        """Each bucket's weights, from the checkpoint of one rank."""
        graphs = [bucket.graph for bucket in self.buckets.values()]
        specs = [spec for graph in graphs for spec in graph.weights]
        if specs and all(spec.find(checkpoint) is None for spec in specs):
            names = ", ".join(dict.fromkeys(spec.name for spec in specs))
            raise ValueError(f"All of the traced model's weights are missing: {names}.")
        return [graph.weights_from(checkpoint) for graph in graphs]

    def copy_state(self, checkpoint: Mapping[str, torch.Tensor]) -> Tensors:
        """The state that the checkpoint of one rank has values for."""
        return states_in([checkpoint], self._state_specs())[0]

    def replace_by_bucket(self, weights: Sequence[Tensors], state: Tensors) -> None:
        """The one rank keeps a single copy of each weight on which buckets agree, and any state not given."""
        shared = {name: x for own in reversed(weights) for name, x in own.items()}
        differing = [{name: x for name, x in own.items() if not _equal(x, shared[name])} for own in weights]
        with self.queue.idle():
            self.weights, self._own_weights = [shared], dict(zip(self.buckets, differing, strict=True))
            self.state, self._passed_checks = [self.state[0] | state], set()

    def read(self, name: str, rank: int) -> torch.Tensor:
        with self.queue.idle():
            return self._find(name, rank)[1].clone()

    def write(self, name: str, rank: int, tensor: torch.Tensor) -> None:
        with self.queue.idle():
            name, held = self._find(name, rank)
            if tensor.shape != held.shape:
                raise KeyError(
                    f"{name} has shape {list(held.shape)}, and the tensor has {list(tensor.shape)}."
                )
            if name in self.state[rank]:
                held.copy_(tensor.detach())
            else:
                self.weights[rank][name] = copy_as(tensor, held.dtype)

    def _find(self, alias: str, rank: int) -> tuple[str, torch.Tensor]:
        if not 0 <= rank < len(self.ranks):
            raise IndexError(f"The rank is {rank}, and the local ranks are 0 to {len(self.ranks) - 1}.")
        name = self.inventory.canonical_name(alias)
        held = self.inventory.constants | self.weights[rank] | self.state[rank]
        if name not in held:
            raise KeyError(f"The model has no state or weight {alias!r}. {suggest(alias, held)}")
        return name, held[name]

    def _state_specs(self) -> list[Spec]:
        """With the shapes that the model holds, of which a bucket may take a slice."""
        specs = {spec.name: spec for bucket in self.buckets.values() for spec in bucket.graph.state}
        held = self.state[0]
        return [s._replace(shape=tuple(held[name].shape)) if name in held else s for name, s in specs.items()]

    # Loading

    def _check_fits(self) -> Footprint:
        """All weights and state stay in HBM, and one bucket runs at a time. It needs no weight's values."""
        state = self._state_specs()
        if not self._executables:
            as_stored = self.as_stored | {spec.name for spec in state}
            self._executables = {
                key: x.executable.reading_as_stored(as_stored) for key, x in self.buckets.items()
            }
        members = [(each, self._own_weights.get(key, {})) for key, each in self._executables.items()]
        state_bytes = sum(spec.nbytes for spec in state)
        if len(members) == 1:
            footprint = members[0][0].footprint()
            footprint["state"] = max(footprint["state"], state_bytes)
        else:
            footprint = joint_footprint(members) | {"state": state_bytes}
        for each, _ in members:
            check_fits(footprint, each.target, alone=not each.captured.groups)
        return footprint

    def load(self, chosen: tuple[int, ...]) -> None:
        """Move to the chosen cores."""
        self._finish_loading()
        self._occupy(chosen)

    def load_ranks(
        self,
        weights: list[Tensors] | None,
        initial_state: Callable[[], Checkpoints],
        optional: Collection[str],
    ) -> None:
        """Put each rank on a core, with new state and any new weights. If that fails, nothing has changed."""
        with self.queue.idle():
            # The check of size comes first, so that it can be had without the weights.
            footprint = None if self.cores() else self._check_fits()
            weights = weights or self.complete_weights(optional)
            with torch.inference_mode(False):
                state = self.inventory.new_state(initial_state(), weights)
            if footprint:
                cores.occupy(self, tuple(range(len(self.ranks))), footprint, self.target)
            self.set_weights(weights)
            self.state = state

    def load_in_background(self, chosen: tuple[int, ...]) -> None:
        loader = ThreadPoolExecutor(1, "neuronsim-load")
        self._loading = loader.submit(contextvars.copy_context().run, self._occupy, chosen)
        loader.shutdown(wait=False)

    def ensure_loaded(self, request: cores.Request | None = None) -> None:
        self._finish_loading()
        with self.queue.idle():
            if not cores.occupied_by(self):
                self._occupy(cores.choose(request, self.target))

    def cores(self) -> tuple[int, ...]:
        self._finish_loading()
        return cores.occupied_by(self)

    def _occupy(self, chosen: tuple[int, ...]) -> None:
        with self.queue.idle():
            cores.occupy(self, chosen, self._check_fits(), self.target)

    def _finish_loading(self) -> None:
        loading, self._loading = self._loading, None
        if loading:
            loading.result()

    # Running

    def run(self, key: str, inputs: ByRank) -> list[list[torch.Tensor]]:
        """Run every local rank. The result has each rank's flat outputs."""
        self._find_hosts(key)
        written, own = self.buckets[key].graph.written_inputs, [list(each) for each in inputs]
        # Each rank has its own HBM, so a copy of its own. A write reaches the first that was given the tensor.
        for rank, tensors in enumerate(own[1:], 1):
            for n, x in enumerate(tensors):
                if n not in written or any(overlap(x, earlier[n]) for earlier in own[:rank]):
                    tensors[n] = x.clone()
        with self.queue.idle():
            return self._run_ranks(key, own)

    def submit(self, key: str, inputs: ByRank) -> list[list[PendingTensor]]:
        """As `run`, but returns at once."""
        self._find_hosts(key)
        graph = self.buckets[key].graph
        if graph.written_inputs:
            raise RuntimeError(
                f"The model writes to its input {graph.inputs[graph.written_inputs[0]].name!r}, and an "
                "asynchronous call works on a copy. Clone that input in the model, or use another forward_mode."
            )
        # The caller may write to its inputs before the call has run.
        copies = [[x.detach().clone() for x in own] for own in inputs]
        call = self.queue.submit(lambda: self._run_ranks(key, copies))
        outputs = range(graph.output_count)
        return [[PendingTensor.of(call, n, rank) for n in outputs] for rank in range(len(copies))]

    def run_one_rank(
        self, key: str, inputs: Sequence[torch.Tensor], views: Tensors, split_axis: int | None = None
    ) -> list[torch.Tensor]:
        """Run on the caller's thread. `views` replace state, and `split_axis` marks a part of a larger batch."""
        graph, weights = self.buckets[key].graph, self.weights_of(key)
        if split_axis is not None and not graph.mismatch([x.shape for x in inputs]):
            self._check_once(
                (key, split_axis), lambda: padding.check_split(graph, weights, inputs, split_axis)
            )
        if not self.weights_are_resident:
            events.emit(events.Upload(sum(x.nbytes for x in weights.values())))
        with self.queue.idle() if self.state[0] else contextlib.nullcontext():
            return self._executables[key].run(weights, self.state[0] | views, inputs)

    def check_padding(
        self, key: str, given: Sequence[torch.Tensor], padded: Sequence[torch.Tensor], views: Tensors
    ) -> None:
        """Refuse padding that changes a bucket's results."""
        graph, held = self.buckets[key].graph, self.weights_of(key) | self.state[0] | views
        grown = padding.grown_axes(graph, given, padded)
        if any(grown):
            self._check_once((key, grown), lambda: padding.check_padding(graph, held, given, padded))

    def _check_once(self, case: Hashable, check: Callable[[], bool]) -> None:
        with self._check_lock:
            if case not in self._passed_checks and check():
                self._passed_checks.add(case)

    def _run_ranks(self, key: str, inputs: ByRank) -> list[list[torch.Tensor]]:
        def run(rank: int) -> list[torch.Tensor]:
            local = rank - self.ranks.start
            return self._executables[key].run(self.weights[local], self.state[local], inputs[local])

        return run_ranks(run, self.ranks, self._hosts)

    def _find_hosts(self, key: str) -> None:
        remote = self.buckets[key].remote_ranks(self.ranks, self.world_size)
        if remote and not self._hosts:
            if not processes.join():
                raise RuntimeError(
                    f"The model's collectives need ranks {remote}, which are not in this process. Start a process "
                    "for each share of the ranks with torchrun, or leave out start_rank and local_ranks_size."
                )
            self._hosts = processes.find_hosts(self.ranks, self.world_size)


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or (a.dtype == b.dtype and a.equal(b))

"""A training step of any size, predicted in one process. Each pipeline rank runs on tensors that have no values."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..parallel import as_rank, core
from ..parallel.stepping import step_on_core
from ..parallel.utils import in_place_of
from ..reports.profile import Profile
from ..reports.recording import profile_of
from ..runtime import events
from . import timeline
from .meter import Reading, storages
from .model import NxDPPModel
from .scheduler import Pass
from .stages import named_tensors
from .wire import Form

OptimizerFactory = Callable[[list[nn.Parameter]], torch.optim.Optimizer]

# The first backward makes the gradients, and every later one adds to them as the second does.
_DISTINCT_MICROBATCHES = 2


def estimate_step(
    model: nn.Module | Callable[[], nn.Module],
    inputs: Mapping[str, Tensor],
    *,
    tensor_parallel_size: int = 1,
    pipeline_parallel_size: int = 1,
    data_parallel_size: int = 1,
    optimizer: OptimizerFactory | None = None,
    activation_checkpointing: bool = False,
    options: Mapping[str, Any] | None = None,
    **pipeline_config: Any,
) -> Profile:
    """The profile of `run_train(**inputs)` and an optimizer's step, with the figures of the whole world.

    `model` may be a function that builds it, which is called on the meta device with the parallel state in force.
    `inputs` are one replica's batch, and `pipeline_config` goes to NxDPPModel.
    """
    sizes = tensor_parallel_size, pipeline_parallel_size, data_parallel_size
    if min(sizes) < 1:
        raise ValueError(f"The tensor, pipeline and data-parallel sizes must be 1 or more, not {sizes}")
    if not isinstance(inputs, Mapping):
        raise TypeError(
            f"inputs is a dict from the names of forward()'s arguments to tensors, not a {type(inputs).__name__}"
        )
    if optimizer is not None and not callable(optimizer):
        raise TypeError("optimizer takes a class, such as torch.optim.AdamW, or a function of the parameters")
    stride = tensor_parallel_size * data_parallel_size
    pose = functools.partial(as_rank, stride * pipeline_parallel_size)
    if not isinstance(model, nn.Module):
        with pose(0, *sizes[:2]), torch.device("meta"):
            model = model()
    defaults = {"input_names": list(inputs), "auto_partition": "pipeline_cuts" not in pipeline_config}
    config: dict[str, Any] = defaults | pipeline_config | {"param_init_fn": lambda module: None}
    fake = _torch.FakeTensorMode(allow_non_fake_inputs=True)
    ranks = []
    for place in range(pipeline_parallel_size):
        own = _meta_copy(model)
        with pose(place * stride, *sizes[:2]), fake, core.using(options):
            ranks.append(_DryRank(NxDPPModel(own, **config), inputs, activation_checkpointing))
    with pose(0, *sizes[:2]), fake, core.using(options), torch.enable_grad(), events.muted():
        _run_passes(ranks)
        updates: dict[str, tuple[Reading, int]] = {}
        for rank in ranks:
            rank.close()
            if optimizer and any(x.grad is not None for x in rank.model.local_parameters()):
                rank.update(optimizer, updates)
    ledgers = [rank.meter.ledger() for rank in ranks]
    note = timeline.play(ledgers, ranks[0].meter.target.hbm_capacity(alone=False))
    slowest = ranks[max(range(len(ranks)), key=lambda place: ledgers[place].busy_s)]
    return profile_of([*slowest.heard(), note, events.Note({"latency_s": note.figures["step_time_s"]})])


def _meta_copy(model: nn.Module) -> nn.Module:
    memo = {id(x): in_place_of(x, torch.empty_like(x, device="meta")) for _, x in named_tensors(model)}
    return copy.deepcopy(model, memo)


class _DryRank:
    def __init__(self, model: NxDPPModel, inputs: Mapping[str, Tensor], checkpointing: bool) -> None:
        if checkpointing:
            model.checkpoint_layers()
        batch = _torch.tree_map_only(
            Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="cpu"), inputs
        )
        self.model, self.share = model, model._partitioned()
        self.worker = self.share.worker(batch, model.num_microbatches, training=True, only_loss=True)
        self.meter, self.passes = self.share.meter(), model._passes(training=True)

    def close(self) -> None:
        """Fill in the microbatches that repeat, and measure what follows them."""
        measured = self.meter.passes
        self.meter.passes = {
            x: measured[x._replace(mb=min(x.mb, _DISTINCT_MICROBATCHES - 1))] for x in self.passes
        }
        self.meter.measure_closing("reduce gradients", self.share.reduce_gradients)

    def update(self, make_optimizer: OptimizerFactory, known: dict[str, tuple[Reading, int]]) -> None:
        """Measure an optimizer's step and state, unless `known` has those of a rank with like parameters."""
        parameters = list(self.model.local_parameters())
        marks = ({name: x for name, x in vars(each).items() if name[0] != "_"} for each in parameters)
        likeness = repr(
            [(Form.of(x), x.grad is None, mark) for x, mark in zip(parameters, marks, strict=True)]
        )
        if likeness not in known:
            optimizer = make_optimizer(parameters)
            step_on_core(optimizer)
            try:
                # The first step makes the state.
                optimizer.step()
            except _torch.NEEDS_VALUES as error:
                raise RuntimeError(
                    f"{type(optimizer).__name__}.step reads the values of tensors, so it cannot run on the core, "
                    "and an estimate has none. Pass another optimizer, or none."
                ) from error
            state = list(_tensors_in(optimizer))
            _, reading = self.meter.measure(optimizer.step, state)
            known[likeness] = (
                reading,
                sum(storages([*state, *parameters]).values()) - sum(storages(parameters).values()),
            )
        self.meter.closing["optimizer"], state_bytes = known[likeness]
        self.meter.state_bytes += state_bytes

    def heard(self) -> Iterator[events.Event]:
        return (
            event
            for each in (*self.meter.passes.values(), *self.meter.closing.values())
            for event in each.heard
        )


def _run_passes(ranks: list[_DryRank]) -> None:
    stages = range(len(ranks[0].share.partition))
    for mb in range(min(ranks[0].model.num_microbatches, _DISTINCT_MICROBATCHES)):
        parcel = None
        for step in [*(Pass(False, s, mb) for s in stages), *(Pass(True, s, mb) for s in reversed(stages))]:
            rank = ranks[step.stage % len(ranks)]
            with core.carried_autocast():
                parcel = rank.meter.measure_pass(step, functools.partial(rank.worker.run, step, parcel))


def _tensors_in(optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
    for leaf in _torch.tree_leaves(vars(optimizer)):
        if isinstance(leaf, Tensor):
            yield leaf
        elif isinstance(leaf, torch.optim.Optimizer):
            yield from _tensors_in(leaf)

"""What `trace` and `compile` hand to each other, under AWS's names. The formats are our own."""

from __future__ import annotations

import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..aot import archive
from ..aot.captured import Captured
from ..aot.executable import Executable
from ..aot.specs import Spec, Tensors
from ..files import read_bytes
from .signature import ModelParamInfo, ProvidedArgInfo


class ModelBuilderConstants:
    DEFAULT_COMPILER_WORKDIR = os.path.join(tempfile.gettempdir(), "nxd_models")
    DEFAULT_WORLD_SIZE = 1
    GRAPH_HLO_FILE = "graph.hlo"
    LAYOUT_TRANSFORMER_KEY = "layout_transformer"
    LOG_FILE_DEFAULT_NAME = "log-neuron-cc.txt"
    METANEFF_FILE = "metaneff.pb"
    NEFF_FILE = "graph.neff"
    WRAPPED_NEFF_FILE = "wrapped_neff.hlo"


class Hlo:
    """The graph that the compiler takes, in the place of AWS's HLO module."""

    def __init__(self, captured: Captured) -> None:
        self.captured = captured

    def SerializeToString(self) -> bytes:
        return self.captured.to_bytes()

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.SerializeToString()).hexdigest()

    @property
    def default_key(self) -> str:
        return f"model_{self.digest[:8]}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hlo) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Hlo({self.captured})"


@dataclass(frozen=True)
class Metaneff:
    """The tensors that a graph takes, and what a trace knows of them that the graph does not say."""

    inputs: tuple[Spec, ...]
    weights: tuple[Spec, ...]
    state: tuple[Spec, ...]
    # As in `aot.buckets.Bucket`.
    skipped_weights: tuple[str, ...] = ()
    written_parameters: tuple[str, ...] = ()
    traced_state: Tensors = field(default_factory=dict, compare=False)

    def SerializeToString(self) -> bytes:
        return archive.pack("metaneff", vars(self))

    @classmethod
    def of(
        cls, captured: Captured, skipped: Sequence[str], written: Sequence[str], state: Tensors
    ) -> Metaneff:
        return cls(captured.inputs, captured.weights, captured.state, tuple(skipped), tuple(written), state)


@dataclass
class TraceArtifacts:
    hlo: Hlo
    metaneff: Metaneff
    flattener: Callable[[Any], list[torch.Tensor]]
    packer: Callable[[Sequence[torch.Tensor]], Any]
    weight_name_to_idx: dict[str, int]
    weight_names_to_skip: set[str]
    provided_args: list[ProvidedArgInfo]
    model_params: list[ModelParamInfo]


@dataclass
class CompilationArtifacts:
    neff_filepath: str
    # What `compile` made, which spares a model in the same process a second compile.
    _executable: Executable | None = field(default=None, kw_only=True, repr=False, compare=False)

    def get_neff_bytes(self) -> bytes:
        return read_bytes(self.neff_filepath)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_executable": None}


@dataclass
class WLOArtifacts(CompilationArtifacts):
    wrapped_neff_hlo_filepath: str | None = None


@dataclass
class LayoutTransformerArtifacts:
    hlo_filepath: str
    neff_filepath: str
    metaneff_filepath: str

    def construct_layout_transformer_object(self, local_ranks_size: int) -> LayoutTransformerArtifacts:
        """`NxDModel` takes the artefacts themselves, for any number of ranks."""
        return self

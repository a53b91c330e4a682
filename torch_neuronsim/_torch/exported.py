"""How `torch.export.save` numbers dtypes, layouts and memory formats."""

from torch._export.serde.schema import SCHEMA_VERSION
from torch._export.serde.serialize import _SERIALIZE_TO_TORCH_DTYPE as DTYPES
from torch._export.serde.serialize import _SERIALIZE_TO_TORCH_LAYOUT as LAYOUTS
from torch._export.serde.serialize import _SERIALIZE_TO_TORCH_MEMORY_FORMAT as MEMORY_FORMATS

__all__ = ["DTYPES", "LAYOUTS", "MEMORY_FORMATS", "SCHEMA_VERSION"]

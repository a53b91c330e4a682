"""The random tensors from which every distribution is made."""

from torch_neuronsim.compiler import primitives

from ..tiles import random
from .registry import routine

routine(random.bits, primitives.random_bits)
routine(random.uniform, primitives.random_uniform)
routine(random.normal, primitives.random_normal)
routine(random.mask, primitives.random_mask)

"""Makes random programs as Python source, so that a failure prints its own reproducer.

An op with a jump, such as a comparison, is applied only to values that are `exact`: those that the device
must give bit for bit. Otherwise a last-bit difference could rightly change a result by any amount.
"""

import itertools
import math
import random
import re
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop

SMALL = (1, 2, 3, 4, 6, 8)
EDGES = (1, 5, 16, 127, 128, 129, 511, 512, 513)
TOO_LONG_FOR_SBUF = (33_000, 70_001)
MOST_ELEMENTS = 300_000
HOST_OP = "aten::flip"


# In eager these are plain Python, since PyTorch's own would compile.
def cond(predicate, then, otherwise, x):
    if torch.compiler.is_compiling():
        return torch.cond(predicate, then, otherwise, (x,))
    return then(x) if predicate else otherwise(x)


def repeat(turns, body, x):
    if torch.compiler.is_compiling():
        return while_loop(
            lambda n, x: n < turns, lambda n, x: (n + 1, body(x)), (torch.zeros_like(turns), x)
        )[1]
    for _ in range(turns):
        x = body(x)
    return x


def running(step, xs):
    """The carry after each row."""
    if torch.compiler.is_compiling():
        return scan(lambda carry, row: (step(carry, row), step(carry, row)), torch.zeros_like(xs[0]), xs)[1]
    return torch.stack(list(itertools.accumulate(xs, step, initial=torch.zeros_like(xs[0])))[1:])


def each_row(body, xs):
    return map_rows(body, xs) if torch.compiler.is_compiling() else torch.stack([body(row) for row in xs])


NAMES = {"torch": torch, "F": torch.nn.functional, "grouped_mm": torch.nn.functional.grouped_mm}
NAMES |= {function.__name__: function for function in (cond, repeat, running, each_row)}


def grouped_mm_in_any_dtype(rows, experts, offs):
    return torch.cat(
        [part @ expert for part, expert in zip(rows.tensor_split(offs.tolist()), experts, strict=False)]
    )


class Input(NamedTuple):
    shape: tuple
    dtype: torch.dtype
    order: tuple
    step: int

    def make(self, resized):
        shape = [resized.get(size, size) for size in self.shape]
        wider = [*shape[:-1], shape[-1] * self.step + self.step - 1] if shape else shape
        values = torch.randn(wider) * (1 if self.dtype.is_floating_point else 3)
        tensor = torch.empty_permuted(wider, self.order, dtype=self.dtype).copy_(values)
        return tensor[..., 1::2] if shape and self.step == 2 else tensor


@dataclass
class Variable:
    name: str
    tensor: torch.Tensor
    exact: bool
    used: bool = False

    def __str__(self):
        self.used = True
        return self.name


class Program:
    def __init__(self, seed, dtype=torch.float32, writes=True, host_ops=False, experts=False, control=False):
        self.random, self.dtype = random.Random(seed), dtype
        self.inputs, self.variables, self.lines = {}, [], []
        shape = [self.random.choice(SMALL if self.chance(0.5) else EDGES) for _ in range(self.between(1, 4))]
        if self.chance(0.04):
            shape[self.random.randrange(len(shape))] = self.random.choice(TOO_LONG_FOR_SBUF)
        while math.prod(shape) > MOST_ELEMENTS:
            shape.remove(sorted(shape)[-2])
        self.new_input(shape, self.pick(*[None] * 9, torch.int64, torch.int32, torch.int8))
        steps = [self.unary, self.binary, self.view, self.reduction] * 3
        steps += [self.binary, self.along_rows, self.product, self.movement, self.exact_op, self.cast] * 2
        steps += [self.lookup, self.stencil, self.attention, self.integer_op]
        steps += [self.write] * 3 * writes + [self.host_op] * 3 * host_ops + [self.experts] * 8 * experts
        steps += [self.control_flow] * 10 * control
        length = self.between(3, 14)
        while len(self.lines) < length:
            self.add(self.random.choice(steps))
        results = [v.name for v in self.variables if not v.used or self.chance(0.15)]
        body = [*self.lines, f"return {', '.join(results or [self.variables[-1].name])},"]
        self.source = "\n    ".join([f"def program({', '.join(self.inputs)}):", *body])

    def __str__(self):
        return "\n".join([*(f"# {name}: {spec}" for name, spec in self.inputs.items()), self.source])

    def function(self, wide=False):
        """If `wide`, every float is a float64."""
        names = NAMES | ({"grouped_mm": grouped_mm_in_any_dtype} if wide else {})
        widened = re.sub(r"torch\.b?float\d+", "torch.float64", self.source).replace(".float()", ".double()")
        exec(widened if wide else self.source, names)
        return names["program"]

    def arguments(self, resized=None, wide=False, seed=0):
        torch.manual_seed(seed)
        made = [spec.make(resized or {}) for spec in self.inputs.values()]
        return [x.double() if wide and x.is_floating_point() else x for x in made]

    def growth(self):
        """Another value for the largest size: past a tile's edge, unless so many axes have it that memory forbids."""
        largest = max((size for spec in self.inputs.values() for size in spec.shape), default=1)
        shapes = (v.tensor.shape for v in self.variables)
        grown = max(math.prod(size + 132 * (size == largest) for size in shape) for shape in shapes)
        return {largest: largest + (132 if grown < 100 * MOST_ELEMENTS else 3)}

    def add(self, step):
        """Keep the step's line if eager takes it."""
        x = self.variables[-1] if self.chance(0.6) else self.random.choice(self.variables)
        text, exact = step(x)
        names = NAMES | {v.name: v.tensor for v in self.variables}
        try:
            tensor = eval(text, names)
        except (RuntimeError, IndexError):
            return
        if 0 < tensor.numel() <= 2 * MOST_ELEMENTS and tensor.dim() <= 5:
            self.variables.append(Variable(f"v{len(self.lines)}", tensor, exact))
            self.lines.append(f"{self.variables[-1].name} = {text}")

    def chance(self, probability):
        return self.random.random() < probability

    def between(self, least, most):
        return self.random.randint(least, most)

    def pick(self, *choices):
        return self.random.choice(choices)

    def axis(self, x):
        return self.random.randrange(max(1, x.tensor.dim()))

    def permutation(self, rank):
        return tuple(self.random.sample(range(rank), rank))

    def new_input(self, shape, dtype=None):
        order = self.permutation(len(shape)) if self.chance(0.25) else tuple(range(len(shape)))
        spec = Input(tuple(shape), dtype or self.dtype, order, 2 if self.chance(0.1) else 1)
        name = f"x{len(self.inputs)}"
        self.inputs[name] = spec
        self.variables.insert(0, Variable(name, spec.make({}), exact=True, used=True))
        return self.variables[0]

    def partner(self, x):
        """A variable that broadcasts to x."""
        shape = x.tensor.shape
        fitting = [
            v
            for v in self.variables
            if v is not x
            and v.tensor.dim() <= len(shape)
            and all(a in (1, b) for a, b in zip(v.tensor.shape[::-1], shape[::-1], strict=False))
        ]
        if fitting and self.chance(0.75):
            return self.random.choice(fitting)
        kept = [1 if self.chance(0.3) else size for size in shape[self.pick(0, 0, self.axis(x) + 1) :]]
        return self.new_input(kept, self.pick(None, None, None, torch.float32, torch.int32, torch.int64))

    def floating(self, x):
        return str(x) if x.tensor.is_floating_point() else f"{x}.to({self.dtype})"

    def unary(self, x):
        form = self.pick("{}.tanh()", "{}.sigmoid()", "F.gelu({})", "({} * 0.3 + 1)", "-{}", "F.silu({})")
        return form.format(self.floating(x)), False

    def binary(self, x):
        form = self.pick(
            "{} + {}", "{1} - {0}", "{} * ({} * 0.5).tanh()", "{} / ({}.sigmoid() + 1)", "{1} + {0}"
        )
        return form.format(self.floating(x), self.partner(x)), False

    def exact_op(self, x):
        x = x if x.exact else self.random.choice([v for v in self.variables if v.exact] or [x])
        if not x.exact:
            return self.unary(x)
        y, axis, keep = self.partner(x), self.axis(x), self.chance(0.5)
        return self.pick(
            (f"torch.where({x} > 0, {x}, {y})", y.exact),
            (f"{x}.relu()", True),
            (f"{x}.argmax({axis}, keepdim={keep}) % 5", True),
            (f"{x}.max({axis}, keepdim={keep})[0]", True),
            (f"{x}.amin({axis}, keepdim={keep})", True),
            (f"({x} > 1).any({axis}, keepdim={keep}).int()", True),
            (f"({x} < 0).sum({axis}, keepdim={keep}) % 3", True),
            (f"{x}.long().cumsum({axis}) % 4", True),
            (f"{x}.to(torch.int16) * 2", True),
        )

    def cast(self, x):
        shape = f"{x.name}.shape"
        return self.pick(
            (f"{x}.to({self.pick(self.dtype, torch.float32)})", False),
            (f"{x}.clone()", x.exact),
            (f"{x}.contiguous()", x.exact),
            (f"{x} + torch.ones({shape}, dtype={self.dtype})", False),
            (f"torch.full({shape}, 0.5, dtype={self.dtype})", True),
            (f"{x} + torch.arange({shape}[-1]) % 3", False),
            (f"{x} + torch.arange({shape}[-2])[:, None] % 3", False),
        )

    def view(self, x):
        rank, axis = x.tensor.dim(), self.axis(x)
        return self.pick(
            f"{x}.permute({self.permutation(rank)})",
            f"{x}.transpose({axis}, -1)",
            f"{x}.flatten({axis}, {self.between(axis, max(axis, rank - 1))})",
            f"{x}.unflatten({axis}, {self.pick((2, -1), (-1, 2), (3, -1), (-1, 4))})",
            f"{x}.reshape({x}.shape[::-1])",
            f"{x}{self.window(x)}",
            f"{x}{self.window(x)}",
            f"{x}.chunk(2, {axis})[{self.pick(0, -1)}]",
            f"{x}.unsqueeze({axis}).expand({[3 if n == axis else -1 for n in range(rank + 1)]})",
            f"{x}.unsqueeze({self.pick(axis, -1)})",
        ), x.exact

    def window(self, x):
        return f"[{':, ' * self.axis(x)}{self.pick('1:', ':-1', '::2', '1::3', ':1', '0', '-1')}]"

    def reduction(self, x):
        rank = x.tensor.dim()
        axes = sorted(self.permutation(rank)[: self.pick(1, 1, 1, 2, rank)]) or [0]
        count = math.prod(x.tensor.shape[axis] for axis in axes) if rank else 1
        given = f"{axes}, keepdim={self.chance(0.6)}"
        forms = [f"mean({given})", f"logsumexp({given})", f"var({given}, correction=0)"]
        return f"{self.floating(x)}.{self.pick(*forms, *[f'sum({given})'] * 2 * (count < 20))}", False

    def along_rows(self, x):
        axis, y = self.pick(self.axis(x), -1), self.floating(x)
        return self.pick(
            f"{y}.softmax({axis})",
            f"{y}.log_softmax({axis})",
            f"{y}.float().cumsum({axis}) / {y}.shape[{axis}]",
            f"F.layer_norm({y}, {y}.shape[-{self.pick(1, 1, 2)}:], eps=0.1)",
            f"{y} * ({y}.square().mean({axis}, keepdim=True) + 1).rsqrt()",
        ), False

    def product(self, x):
        if not x.tensor.dim() or not x.tensor.is_floating_point():
            return self.unary(x)
        *batch, depth = x.tensor.shape
        width = self.pick(*EDGES, depth, depth) if depth < 1000 and math.prod(batch) < 2000 else 3
        dtype, scale = x.tensor.dtype, f"{depth**-0.5:.3}"
        match self.between(0, 3):
            case 0:
                weight, bias = self.new_input((width, depth), dtype), self.new_input((width,), dtype)
                return f"F.linear({x}, {weight}, {bias}) * {scale}", False
            case 1 if math.prod(batch[:-1]) * depth * width < MOST_ELEMENTS:
                return f"{x} @ {self.new_input((*batch[:-1], depth, width), dtype)} * {scale}", False
            case 2 if batch and batch[-1] * math.prod(batch) < MOST_ELEMENTS:
                return f"{x} @ {x}.mT / {depth}", False
        return f"{x} @ ({self.new_input((depth, width), dtype)} * {scale})", False

    def experts(self, x):
        """The routing comes from an input's values. PyTorch wants bfloat16, in rows of a multiple of 16 bytes."""
        if not x.tensor.dim() or x.tensor.shape[-1] > 513:
            return self.unary(x)
        count, depth, width = self.pick(1, 2, 7, 32), x.tensor.shape[-1], self.pick(8, 24, 136)
        pad = f"(0, 8 - {x}.shape[-1] % 8)"
        rows = f"F.pad({x}.to(torch.bfloat16).reshape(-1, {x}.shape[-1]), {pad}).contiguous()"
        weights = f"F.pad({self.new_input((count, width, depth), torch.bfloat16)}, {pad}).contiguous().mT"
        choices = self.new_input([self.pick(1, 5, 16)], torch.int64)
        routing = f"{choices}[torch.arange({x}.numel() // {x}.shape[-1]) % len({choices})] % {count}"
        ends = f"({routing}).float().histc({count}, 0, {count}).cumsum(0).int()"
        product = f"grouped_mm({rows}, {weights}{self.pick('', '.contiguous()')}, offs={ends})"
        return f"({product}.flatten() * {depth**-0.5:.3}).view(*{x}.shape[:-1], -1)", False

    def control_flow(self, x):
        """An integer input decides branches and counts. Bodies keep the layout, as PyTorch wants."""
        if not x.tensor.dim() or not x.tensor.is_floating_point() or max(x.tensor.shape) > 513:
            return self.unary(x)
        width, steering = x.tensor.shape[-1], self.new_input([1], torch.int64)
        weight = self.new_input((width, width), x.tensor.dtype)
        bodies = (
            "t.tanh()",
            "t.softmax(-1) * 2",
            f"(t @ {weight} * {width**-0.5:.3}).sigmoid()",
            "t - t.logsumexp(-1, keepdim=True)",
        )
        first, second = (self.pick(*bodies) for _ in range(2))
        dense, predicate = f"{x}.clone(memory_format=torch.contiguous_format)", f"{steering}[0] > 0"
        forms = [
            f"cond({predicate}, lambda t: {first}, lambda t: {second}, {dense})",
            f"repeat({steering}[0] % 3 + 1, lambda t: {first}, {dense})",
        ]
        if x.tensor.dim() > 1 and len(x.tensor) <= 16:
            forms += [
                f"running(lambda t, row: {first} + row, {dense})",
                f"each_row(lambda t: cond({predicate}, lambda t: {first}, lambda t: {second}, t), {dense})",
            ]
        return self.pick(*forms), False

    def movement(self, x):
        axis = self.axis(x)
        alike = [v for v in self.variables if v.tensor.shape == x.tensor.shape]
        y = self.random.choice(alike)
        return self.pick(
            f"torch.cat([{x}, {y}], {axis})",
            f"torch.cat([{y}, {x}, {y}], -1)",
            f"torch.stack([{x}, {y}], {axis})",
            f"F.pad({x}, (1, 2), value=1)",
        ), x.exact and y.exact

    def lookup(self, x):
        axis = self.axis(x)
        size = f"{x.name}.shape[{axis}]"
        rows = f"{self.new_input([self.pick(*EDGES[:6])], torch.int64)} % {size}"
        spots = f"{self.new_input(x.tensor.shape, torch.int64)} % {size}"
        return self.pick(
            (f"{x}.index_select({axis}, {rows})", x.exact),
            (f"{x}[{':, ' * axis}{rows}]", x.exact),
            (f"{x}.gather({axis}, {spots})", x.exact),
            (f"{x}.index_fill({axis}, {rows}, 2)", x.exact),
            (f"{x}.roll(3, {axis})", x.exact),
            (f"{x}.tril()", x.exact),
        )

    def stencil(self, x):
        if x.tensor.dim() not in (3, 4) or not x.tensor.is_floating_point() or x.tensor.shape[1] > 513:
            return self.unary(x)
        axes, channels, taps = x.tensor.dim() - 2, x.tensor.shape[1], self.pick(1, 2, 3)
        window = f"stride={self.pick(1, 1, 2)}, padding={self.between(0, taps // 2)}"
        if self.chance(0.3):
            return f"F.avg_pool{axes}d({x}, {taps}, {window})", False
        groups = self.pick(1, 1, channels)
        shape = (groups * self.pick(1, 2, 5), channels // groups, *[taps] * axes)
        weight, scale = self.new_input(shape, x.tensor.dtype), math.prod(shape[1:]) ** -0.5
        return f"F.conv{axes}d({x}, {weight}, {window}, groups={groups}) * {scale:.3}", False

    def attention(self, x):
        if x.tensor.dim() < 3 or not x.tensor.is_floating_point() or max(x.tensor.shape) > 513:
            return self.unary(x)
        *batch, _, width = x.tensor.shape
        shape = (*batch, self.pick(*EDGES[:6]), width)
        if math.prod(shape) > MOST_ELEMENTS:
            return self.unary(x)
        keys, values = (self.new_input(shape, x.tensor.dtype) for _ in range(2))
        given = f"{x}.tanh(), {keys}, {values}, is_causal={self.chance(0.5)}"
        return f"F.scaled_dot_product_attention({given})", False

    def integer_op(self, x):
        if not x.exact:
            return self.unary(x)
        whole = f"{x}.to({self.pick(torch.int64, torch.int32, torch.int16)})"
        return self.pick(
            f"{whole} // 3",
            f"({whole} * 7 - 2) % 5",
            f"({whole} & 6) ^ 1",
            f"{whole}.clamp(-2, 3)",
            f"(({x} > 0) | ({x} < -2)).to(torch.uint8)",
            f"({x}.long() * 3_000_000_019 >> 31) % 7",
        ), True

    def write(self, x):
        """Into an input, or into any other variable and all its aliases."""
        target = self.pick(x, *(v for v in self.variables if v.name in self.inputs))
        source = x if x.tensor.shape == target.tensor.shape else self.partner(target)
        window = self.pick("", "", self.window(target))
        spread = f"{source}.expand_as({target}){window}"
        if any(n > 1 and s == 0 for n, s in zip(target.tensor.shape, target.tensor.stride(), strict=True)):
            return self.unary(x)
        if not target.tensor.is_floating_point():
            return f"{target}{window}.add_(1)", target.exact
        for each in self.variables:
            each.exact &= (
                each.tensor.untyped_storage().data_ptr() != target.tensor.untyped_storage().data_ptr()
            )
        # Eager leaves a write undefined if it overlaps what it reads, so sources are copies.
        return f"{target}{window}." + self.pick(
            f"copy_({spread}.clone())",
            f"add_({spread} * 0.5)",
            f"sub_({target}{window}.mean({self.pick(0, -1)}, keepdim=True))",
            f"copy_({target}{window}.transpose(-1, -2) * 2)",
            f"copy_({target}{window}.cumsum(-1) / {target}.shape[-1])",
            "mul_(0.5)",
            "fill_(2)",
        ), False

    def host_op(self, x):
        return f"{x}.flip({self.axis(x)})", x.exact

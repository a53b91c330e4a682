"""Predicted times of a linear layer with narrow weights, over those in bfloat16."""

import torch
import torch.nn.functional as F

import torch_neuronsim

SIZE, GROUP = 4096, 128


def int8(x, weight, scale):
    return F.linear(x, weight.to(x.dtype) * scale[:, 0])


def int4(x, weight, scale):
    levels = torch.stack([weight & 15, weight >> 4], -1).view(SIZE, -1, GROUP)
    return F.linear(x, ((levels.to(x.dtype) - 8) * scale).flatten(1))


def float8(x, weight, scale):
    one = scale[0, 0, 0].float()
    return torch._scaled_mm(x, weight.t(), one, one, out_dtype=torch.bfloat16)


class Linear(torch.nn.Module):
    def __init__(self, function, dtype, columns=SIZE):
        super().__init__()
        self.function = function
        self.weight = torch.nn.Buffer(torch.empty(SIZE, columns, dtype=dtype))
        self.scale = torch.nn.Buffer(torch.empty(SIZE, 1 if columns == SIZE else SIZE // GROUP, 1).bfloat16())

    def forward(self, x):
        return self.function(x, self.weight, self.scale)


def seconds(layer, rows):
    x = torch.empty(rows, SIZE, dtype=layer.weight.dtype if layer.function is float8 else torch.bfloat16)
    return torch_neuronsim.estimate(layer, (x,), options={"fallback": "error"}).summary()["device_time_s"]


LAYERS = {
    "fp8, by `_scaled_mm`": Linear(float8, torch.float8_e4m3fn),
    "int8, with a scale for each output": Linear(int8, torch.int8),
    f"4 bits, in groups of {GROUP}": Linear(int4, torch.uint8, SIZE // 2),
}
wide = {
    rows: seconds(Linear(lambda x, weight, _: F.linear(x, weight), torch.bfloat16), rows)
    for rows in (1, SIZE)
}
print(f"| Weight | One row | {SIZE} rows |\n|---|---|---|")
for name, layer in LAYERS.items():
    print(f"| {name} |", *(f"{seconds(layer, rows) / each:.2f} |" for rows, each in wide.items()))

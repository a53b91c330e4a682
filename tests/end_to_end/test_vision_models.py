import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import assert_same, check, on_device

CLOSE = {"rtol": 1e-3, "atol": 1e-4}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU())
        self.middle = nn.Sequential(
            nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.GroupNorm(2, 8)
        )
        self.up = nn.Sequential(
            nn.ConvTranspose2d(8, 4, 4, 2, 1), nn.InstanceNorm2d(4, track_running_stats=True)
        )
        self.head = nn.Conv2d(20, 2, 1)

    def forward(self, x):
        skip = self.down(x)
        low = self.middle(skip)
        return self.head(
            torch.cat([skip, self.up(low), F.interpolate(low, scale_factor=2, mode="bilinear")], 1)
        )


def test_unet_trains_and_then_infers():
    theirs = UNet()
    ours, x = copy.deepcopy(theirs), torch.randn(2, 3, 16, 20)
    run = on_device(ours)
    got, want = (
        torch.autograd.grad(f(x).square().mean(), model.parameters())
        for f, model in ((run, ours), (theirs, theirs))
    )
    assert_same((got, ours.state_dict()), (want, theirs.state_dict()), **CLOSE)
    with torch.no_grad():
        check(ours.eval(), x.contiguous(memory_format=torch.channels_last), **CLOSE)


@pytest.mark.long
@pytest.mark.parametrize("family", ["MobileNetV2", "ConvNext"])
def test_model_from_its_config(family):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(depths=[1, 1, 1, 1], initializer_range=0.2)
    model = getattr(transformers, f"{family}Model")(config).eval()
    with torch.no_grad():
        check(lambda x: model(x).pooler_output, torch.randn(2, 3, 64, 64), **CLOSE)

"""An installed copy runs a model from outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT = """
import sys, torch, torch_neuronsim, neuronsim_codegen, neuronsim_passes
for package in (torch_neuronsim, neuronsim_codegen, neuronsim_passes):
    assert package.__file__.startswith(sys.argv[1]), package
model, x = torch.nn.Sequential(torch.nn.Linear(9, 5), torch.nn.GELU()), torch.randn(3, 9)
torch.testing.assert_close(torch.compile(model, backend="neuronsim", options={"fallback": "error"})(x), model(x))
"""


def pip(*args):
    subprocess.run([sys.executable, "-m", "pip", "-q", *map(str, args), "--no-deps"], check=True)


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_model(source, tmp_path):
    if source == "wheel":
        pip("wheel", ROOT, "--wheel-dir", tmp_path)
    site = tmp_path / "site"
    pip("install", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"), "--target", site)
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", SCRIPT, str(site)], cwd=tmp_path, env=environment, check=True)

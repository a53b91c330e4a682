import pytest
import torch

from torch_neuronsim import Profile, tracing
from torch_neuronsim.tracing.profiler import profile as profiler


@pytest.mark.parametrize(("kind", "auto_start", "calls"), [("operator", True, 3), ("trace", False, 2)])
def test_it_records_from_its_start_and_leaves_files(tmp_path, kind, auto_start, calls):
    x = torch.ones(4, 8)
    traced = tracing.trace(torch.nn.Linear(8, 16).eval(), x)
    with profiler(
        neuron_tensorboard_plugin_dir=tmp_path / "logs", profile_type=kind, auto_start=auto_start
    ) as p:
        traced(x)
        p.start()
        traced(x)
        traced(x)
    traced(x)
    (folder,) = (tmp_path / "logs").iterdir()
    assert {file.name for file in folder.iterdir()} == {"profile.json", "report.html"} | (
        {"trace.json"} if kind == "trace" else set()
    )
    assert Profile.load(folder / "profile.json").summary()["matmul_flops"] == calls * 2 * 4 * 8 * 16
    assert p.recorded.summary()["kernels"] == calls


def test_misuse_is_named():
    with pytest.raises(ValueError, match="Did you mean 'trace'"):
        profiler(profile_type="traces")
    with pytest.raises(RuntimeError, match="inside its `with` block"):
        profiler(auto_start=False).start()

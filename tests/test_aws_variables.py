"""AWS's variables and cache flags reach torch.compile."""

import pytest
import torch

from support import on_device
from torch_neuronsim.options import Options


def test_variables_are_weaker_than_flags_and_flags_than_options(monkeypatch):
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn1n")
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "2")
    assert Options.parse() == Options(target="trn1", logical_nc_config=2)
    monkeypatch.setenv("NEURON_CC_FLAGS", "--target inf2 --lnc=1 --no_cache")
    assert Options.parse() == Options(target="inf2", cache=False)
    assert Options.parse({"target": "trn3", "cache": True}) == Options(target="trn3")


@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        ({"NEURON_COMPILE_CACHE_URL": "{}/url"}, "url"),
        ({"NEURON_COMPILE_CACHE_URL": "file://{}/a%20b"}, "a b"),
        ({"NEURON_COMPILE_CACHE_URL": "{}/url", "NEURONSIM_CACHE_DIR": "{}/ours"}, "ours"),
        ({"NEURONSIM_CACHE_DIR": "{}/ours", "NEURON_CC_FLAGS": "--cache_dir='{}/my flag' -O1"}, "my flag"),
    ],
)
def test_the_strongest_setting_places_the_cache(monkeypatch, tmp_path, variables, folder):
    monkeypatch.delenv("NEURONSIM_CACHE_DIR")
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(tmp_path))
    on_device(torch.neg)(torch.ones(2))
    assert {path.parts[-3] for path in tmp_path.rglob("*.entry")} == {folder}


def test_a_remote_cache_is_passed_over_with_a_warning(monkeypatch, cache_root):
    monkeypatch.setenv("NEURON_CC_FLAGS", "--cache_dir=s3://bucket/cache")
    with pytest.warns(RuntimeWarning, match="s3://bucket/cache, which is no local folder"):
        on_device(torch.neg)(torch.ones(2))
    assert list(cache_root.rglob("*.entry"))

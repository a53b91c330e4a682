import dataclasses

import pytest
import torch
from neuronsim_whatif import ChipError, load

import torch_neuronsim

TRN2 = next(target for target in torch_neuronsim.TARGETS if target.name == "trn2")


def chip_file(folder, text, encoding="utf-8"):
    (folder / "mine.toml").write_bytes(text.encode(encoding))
    return folder / "mine.toml"


def summary(neuronsim, rows, **options):
    def model(a, b):
        return (a @ b).softmax(-1)

    compiled = neuronsim.compile(model, **options)
    compiled.assert_equals_eager(torch.randn(rows, 2048) / 45, torch.randn(2048, 2048))
    return compiled.profiles[0].summary()


def test_the_tiler_adapts_to_a_small_sbuf(neuronsim):
    lean, usual = summary(neuronsim, 512, target="trn2-lean"), summary(neuronsim, 512)
    assert lean["peak_sbuf_bytes"] <= 128 * 65_536 < usual["peak_sbuf_bytes"]


@pytest.mark.parametrize(("figure", "engine"), [("dma_engine_bytes_per_ns", "dma"), ("tensor_ghz", "tensor")])
def test_a_slower_part_is_busy_for_longer(neuronsim, tmp_path, monkeypatch, figure, engine):
    monkeypatch.setenv("NEURONSIM_CHIPS", str(chip_file(tmp_path, f'base = "trn2"\nscale.{figure} = 0.5')))
    slow, usual = summary(neuronsim, 128, target="mine"), summary(neuronsim, 128)
    assert slow["engine_active_s"][engine] > 1.5 * usual["engine_active_s"][engine]
    assert slow["device_time_s"] > usual["device_time_s"]


def test_a_loaded_chip_is_a_plugin_by_itself(neuronsim, tmp_path):
    chip = load(
        chip_file(tmp_path, 'base = "trn1"\nname = "tiny"\nhbm_bytes = 1e6\nsbuf_partition_bytes = 32768')
    )
    assert not summary(neuronsim, 130, plugins=[chip], target="tiny")["fits"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_figures_are_set_or_scaled(tmp_path, encoding):
    text = 'base = "trn2"\r\ntensor_ghz = 3 # é\r\n[scale]\r\nhbm_bytes = 1.5\r\n'
    changes = {"name": "mine", "calibrated": False, "tensor_ghz": 3.0, "hbm_bytes": TRN2.hbm_bytes * 3 // 2}
    assert load(chip_file(tmp_path, text, encoding)) == dataclasses.replace(TRN2, **changes)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("tensor_gHz = 2", "Did you mean 'tensor_ghz'"),
        ('tensor_ghz = "2.4 GHz"', "without quotes or a unit"),
        ("tensor_ghz = 2,4", "not valid TOML.*line 2"),
        ("tensor_ghz = nan", "finite"),
        ("dma_engine_bytes_per_ns = 0", "above 0"),
        ("hbm_bytes = 1.5", "whole number"),
        ("sbuf_partition_bytes = 25_165_824", "one partition of the 128"),
        ("tensor_ghz = 2\nscale.tensor_ghz = 2", "both set and scaled"),
        ('name = "trn1"', "cannot be called"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, lines, message):
    with pytest.raises(ChipError, match=f"mine.toml: .*{message}"):
        load(chip_file(tmp_path, f'base = "trn2"\n{lines}'))


def test_a_chip_needs_a_file_and_a_base(tmp_path):
    with pytest.raises(ChipError, match="No such file"):
        load(tmp_path / "absent.toml")
    with pytest.raises(ChipError, match="`base` is missing"):
        load(chip_file(tmp_path, ""))

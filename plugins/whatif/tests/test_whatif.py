import pytest
import torch

import torch_neuronsim


def chip_file(folder, text):
    (folder / "mine.toml").write_text(text)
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
    chip = torch_neuronsim.load_target(
        chip_file(tmp_path, 'base = "trn1"\nname = "tiny"\nhbm_bytes = 1e6\nsbuf_partition_bytes = 32768')
    )
    assert not summary(neuronsim, 130, plugins=[chip], target="tiny")["fits"]

"""The size of an 8B Llama's HTML report, and how long its timeline takes to draw as the profile grows.

Run `python benchmarks/report.py`. It needs Chromium on PATH.
"""

import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from playwright.sync_api import sync_playwright

import torch_neuronsim

LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256, "use_cache": False}
ZOOMS = 16


def measure(browser, profile, path):
    """The report's bytes, and the seconds of CPU that the page takes to open and for its slowest zoom step."""
    profile.save_report(path)
    tab = browser.new_page(offline=True)
    session = tab.context.new_cdp_session(tab)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def busy_s():
        tab.evaluate("new Promise(requestAnimationFrame)")
        metrics = session.send("Performance.getMetrics")["metrics"]
        return next(each["value"] for each in metrics if each["name"] == "TaskDuration")

    tab.goto(path.as_uri())
    tab.wait_for_selector("#timeline output:not(:empty)")
    marks = [busy_s()]
    tab.focus("#timeline canvas")
    for _ in range(ZOOMS):
        tab.keyboard.press("+")
        marks.append(busy_s())
    return path.stat().st_size, marks[0], torch.tensor(marks).diff().max().item()


def main():
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser, smallest_s = playwright.chromium.launch(executable_path=shutil.which("chromium")), None
        for layers in (1, 32):
            config = transformers.LlamaConfig(num_hidden_layers=layers, **LLAMA_8B)
            with torch.device("meta"):
                model = transformers.LlamaForCausalLM(config).bfloat16().eval()
                tokens = torch.zeros(1, 2048, dtype=torch.long)
            profile = torch_neuronsim.estimate(model, (tokens,))
            nbytes, open_s, frame_s = measure(browser, profile, Path(folder) / "report.html")
            smallest_s = smallest_s or frame_s
            print(
                f"{profile.summary()['instructions']:>10,} instructions: {nbytes / 1e6:.2f} MB, opens in "
                f"{open_s:.2f} s, slowest frame {frame_s * 1e3:.0f} ms ({frame_s / smallest_s:.1f} x the first)"
            )


if __name__ == "__main__":
    main()

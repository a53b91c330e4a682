"""Prints what a set of options does to a language model: predicted time, bytes and error.

    python benchmarks/plugins.py '{"disable": ["merge"]}' '{}'

Each argument is a JSON object of options. Errors are those of the logits, against eager in float32.
"""

import argparse
import json

import torch
import transformers

import torch_neuronsim

TEXT = (
    "The ferry left the harbour shortly after dawn, carrying a dozen passengers and a crate of lemons. "
    "Nobody spoke until the lighthouse had sunk behind them. Then an old surveyor unfolded his map and "
    "began to explain why the island had been drawn in the wrong place for almost a century. The first "
    "expedition had trusted a clock that ran four minutes slow, and every later chart had copied the "
    "mistake. A student asked whether it mattered, now that satellites could find any rock in the sea. "
    "He smiled, pointed at the captain, who was steering by a church tower, and said that they would soon "
    "find out. By noon the fog had come in, and the tower was gone. "
)


def errors(logits: torch.Tensor, exact: torch.Tensor) -> str:
    agreement = (logits.argmax(-1) == exact.argmax(-1)).float().mean()
    return f"{(logits.float() - exact).norm() / exact.norm():.2%} | {agreement:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("options", nargs="+", type=json.loads)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    given = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    ids = tokenizer(TEXT * given.tokens, return_tensors="pt").input_ids[:, : given.tokens]
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32).eval()
    exact = model(ids, use_cache=False).logits
    model.to(getattr(torch, given.dtype))

    print(
        "| Options | Device time | Kernels | HBM read | Weights in HBM | Peak SBUF | Logit error | Same top token |"
    )
    print("|---|" + "---:|" * 7)
    print(f"| eager, on the CPU |{' |' * 5} {errors(model(ids, use_cache=False).logits, exact)} |")
    for options in given.options:
        torch.compiler.reset()
        with torch_neuronsim.profile() as profile:
            compiled = torch.compile(model, backend="neuronsim", options={"fallback": "error"} | options)
            logits = compiled(ids, use_cache=False).logits
        summary = profile.summary()
        sizes = summary["hbm_read_bytes"], summary["hbm_bytes"]["weights"], summary["peak_sbuf_bytes"]
        cells = (
            f"`{json.dumps(options)}`",
            f"{summary['device_time_s'] * 1e3:.2f} ms",
            str(summary["kernels"]),
            *(f"{size / 2**20:.0f} MiB" for size in sizes),
            errors(logits, exact),
        )
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        main()

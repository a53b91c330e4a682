"""Serves requests of many lengths with a small BERT in three ways: fixed shapes, buckets, dynamic shapes."""

import random
import time

import torch
from transformers import BertConfig, BertModel

import torch_neuronsim

config = BertConfig(hidden_size=256, num_hidden_layers=2, num_attention_heads=4, intermediate_size=1024)
model = BertModel(config).eval()
generator = random.Random(0)
lengths = [min(512, 2 + int(generator.lognormvariate(4, 0.9))) for _ in range(12)]
sizes = torch_neuronsim.suggest_buckets(lengths, budget=3)
print(f"lengths {sorted(lengths)}\nsuggested buckets {sizes}\n")


def padded_to(sizes):
    return {"buckets": {"input_ids": {1: sizes}, "attention_mask": {1: sizes}}, "pad_values": 0}


def serve(compiled):
    start = time.process_time()
    for length in lengths:
        ids = torch.randint(1000, 2000, (1, length))
        request = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        got, want = compiled(**request), model(**request)
        torch.testing.assert_close(got.last_hidden_state, want.last_hidden_state, rtol=0, atol=1e-4)
    return time.process_time() - start


def measure(dynamic, options):
    torch.compiler.reset()
    before = torch_neuronsim.stats()["graphs_compiled"]
    options = options | {"fallback": "error", "cache": False}
    compiled = torch.compile(
        model, backend="neuronsim", dynamic=dynamic, options=options, recompile_limit=len(lengths)
    )
    first_pass = serve(compiled)
    with torch_neuronsim.profile() as profile:
        second_pass = serve(compiled)
    return torch_neuronsim.stats()["graphs_compiled"] - before, first_pass - second_pass, profile.summary()


WAYS = {
    "a fixed shape for each length": (False, {}),
    "one fixed shape, 512": (False, padded_to([512])),
    "buckets, powers of two": (False, padded_to("pow2")),
    "buckets, suggested": (False, padded_to(sizes)),
    "dynamic shapes": (True, {}),
}
with torch.no_grad():
    results = {way: measure(*settings) for way, settings in WAYS.items()}

needed_flops = results["a fixed shape for each length"][2]["matmul_flops"]
print(f"{'':30} {'compiles':>8} {'compile time':>13} {'predicted latency':>18} {'wasted work':>12}")
for way, (compiles, seconds, summary) in results.items():
    latency_ms, wasted = summary["latency_s"] / len(lengths) * 1e3, 1 - needed_flops / summary["matmul_flops"]
    print(f"{way:30} {compiles:8} {seconds:11.1f} s {latency_ms:15.3f} ms {wasted:12.0%}")

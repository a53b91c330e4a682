"""Shows whether a change moved the generated code or a prediction.

    python benchmarks/replay.py main          # that commit against the working tree
    python benchmarks/replay.py main HEAD

Each side estimates this file's corpus, and dumps its kernels, listings and summaries.
The exit status is 1 if they differ.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def corpus():
    """Each case's name, model, arguments, keyword arguments, options, and whether it trains."""
    import torch
    import transformers
    from torch import nn

    torch.manual_seed(0)
    ids, rows = torch.zeros(2, 40, dtype=torch.long), torch.zeros(300, 256)
    sizes = {"vocab_size": 500, "hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4}
    bert = transformers.BertModel(transformers.BertConfig(**sizes, num_hidden_layers=1)).eval()
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))
    mlp = nn.Sequential(nn.Linear(256, 640), nn.GELU(), nn.Dropout(), nn.Linear(640, 256), nn.LayerNorm(256))
    cnn = nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 32, 3, groups=32), nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(1)),
    )

    def indexing(x):
        values, order = x.sort(-1)
        return x.gather(1, order).cumsum(-1), values.topk(5).values, x.scatter_add(1, order, values)

    def with_a_host_op(x):
        return (x.exp().double().sin().float() @ x.T).softmax(-1)

    yield "bert", bert, (ids,), {}, {"target": "trn1", "auto_cast": "matmult"}, False
    yield "llama", llama.bfloat16().eval(), (ids,), {"use_cache": False}, {"target": "trn2"}, False
    yield "llama_training", llama, (ids,), {"labels": ids, "use_cache": False}, {"target": "trn1"}, True
    yield "mlp_training", mlp, (rows,), {}, {"target": "trn3", "logical_nc_config": 1}, True
    yield "cnn", cnn.eval(), (torch.zeros(2, 3, 40, 40),), {}, {"target": "inf2"}, False
    yield "cnn_training", cnn.train(), (torch.zeros(2, 3, 20, 20),), {}, {"target": "trn2"}, True
    yield "indexing", indexing, (rows,), {}, {"target": "trn2"}, False
    yield "host_op", with_a_host_op, (rows,), {}, {"target": "trn1", "fallback": "allow"}, False


def dump(folder):
    import torch_neuronsim

    for name, model, args, kwargs, options, train in corpus():
        options["dump_dir"] = folder / name
        summary = torch_neuronsim.estimate(model, args, kwargs, options=options, train=train).summary()
        for path in folder.glob(f"{name}/*/*"):
            if not path.name.startswith(("kernel_", "program_")):
                path.unlink()
        (folder / name / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")


def dump_commit(commit, folder):
    """The working tree stands for a commit of None."""
    with tempfile.TemporaryDirectory() as checkout:
        source = Path(checkout) if commit else ROOT
        if commit:
            archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, stdout=subprocess.PIPE)
            with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
                files.extractall(source, filter="data")
        path = os.pathsep.join(str(source / part) for part in ("", "passes", "codegen"))
        subprocess.run(
            [sys.executable, __file__, "--dump", folder], env=os.environ | {"PYTHONPATH": path}, check=True
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("old", nargs="?", default="HEAD", help="a commit; HEAD by default")
    parser.add_argument("new", nargs="?", help="a commit; the working tree by default")
    parser.add_argument(
        "--dump", type=Path, metavar="FOLDER", help="only dump, with the package that Python finds"
    )
    arguments = parser.parse_args()
    if arguments.dump:
        return dump(arguments.dump)
    with tempfile.TemporaryDirectory() as scratch:
        dump_commit(arguments.old, Path(scratch, "old"))
        dump_commit(arguments.new, Path(scratch, "new"))
        status = subprocess.run(
            ["git", "--no-pager", "diff", "--no-index", "old", "new"], cwd=scratch
        ).returncode
    print("They differ." if status else "Nothing moved.")
    return status


if __name__ == "__main__":
    sys.exit(main())

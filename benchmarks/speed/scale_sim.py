"""SCALE-Sim on one 128 x 768 x 3072 matmul. It needs NumPy 2.2, so it runs in another environment's Python."""

import subprocess
import tempfile
from pathlib import Path

# A weight-stationary array of a NeuronCore's size, with SBUF split evenly among the three operands.
CONFIG = """
[general]
run_name = matmul
[run_presets]
InterfaceBandwidth = CALC
UseRamulatorTrace = False
[architecture_presets]
ArrayHeight = 128
ArrayWidth = 128
IfmapSramSzkB = 8192
FilterSramSzkB = 8192
OfmapSramSzkB = 8192
IfmapOffset = 0
FilterOffset = 10000000
OfmapOffset = 20000000
Dataflow = ws
ReadRequestBuffer = 32
WriteRequestBuffer = 32
[layout]
IfmapCustomLayout = False
FilterCustomLayout = False
IfmapSRAMBankBandwidth = 128
IfmapSRAMBankNum = 1
IfmapSRAMBankPort = 2
FilterSRAMBankBandwidth = 128
FilterSRAMBankNum = 1
FilterSRAMBankPort = 2
[sparsity]
SparsitySupport = false
"""
SCRIPT = """
import time
from scalesim.scale_sim import scalesim
start = time.perf_counter()
scalesim(True, False, "array.cfg", "matmul.csv", "layout.csv", input_type_gemm=True).run_scale()
print(time.perf_counter() - start)
"""


def seconds(python):
    files = {
        "array.cfg": CONFIG,
        "matmul.csv": "Layer,M,N,K,\nmatmul,128,3072,768,\n",
        "layout.csv": "Layer,\n",
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        done = subprocess.run([python, "-c", SCRIPT], cwd=folder, check=True, stdout=subprocess.PIPE)
    return float(done.stdout.split()[-1])

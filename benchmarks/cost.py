"""The CPU time and peak memory of some work, in a process of its own and with an empty cache."""

import os
import resource
import subprocess
import sys
import tempfile
import time


def print_cost(work, *args):
    start = time.process_time()
    work(*args)
    print(time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


def in_new_process(name):
    """Run this script again with one argument, for which it must call `print_cost`."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"NEURONSIM_CACHE_DIR": empty}
        printed = subprocess.check_output([sys.executable, sys.argv[0], name], env=environment)
    return map(float, printed.split())

"""The time to a first batch in a new process, beyond importing torch."""

import os
import statistics
import subprocess
import sys
import tempfile

_FIRST_BATCH = """
import time
import torch
start = time.perf_counter()
from storages import EREBuffer
buffer = EREBuffer(1_000_000, num_proc=1, autoreset="next_step", alpha=0.6, n_step=3)
buffer.add([[0.0] * 17], [0], [[1.0] * 17], [0], [0], [0])
buffer.after_gradients(buffer.sample(256), {"errors": torch.ones(256)})
print(time.perf_counter() - start)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        command, env = [sys.executable, "-c", _FIRST_BATCH], os.environ | {"NUMBA_CACHE_DIR": cache}
        first, *later = (float(subprocess.check_output(command, env=env)) for _ in range(4))
    print(f"the first time ever: {first:.1f} s; after that: {statistics.median(later):.2f} s")


if __name__ == "__main__":
    main()

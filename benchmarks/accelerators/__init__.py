"""What an H100's and a TPU v5p's compilers make of jaccum and optax. Nothing is run.

Neither needs its hardware. Each needs Python 3.12, and an environment of its own with
the `h100` or the `v5p` extra. The timed benchmarks share the models and contestants.
"""

import os

# libtpu asks a cloud's metadata server about its host, unless it is told all of this.
os.environ.update(
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    TPU_ACCELERATOR_TYPE="v5p-8",
    TPU_SKIP_MDS_QUERY="1",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
)

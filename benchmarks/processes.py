"""Running a module in two processes that share JAX's distributed runtime."""

import contextlib
import pathlib
import socket
import subprocess
import sys
import tempfile

import jax


def launch(module, *, timeout):
    """Runs `python -m module ADDRESS RANK` twice, and returns what each printed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2)]
        workers = []
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", module, address, str(rank)]
            root = pathlib.Path(__file__).parents[1]
            worker = stack.enter_context(
                subprocess.Popen(command, cwd=root, stdout=log)
            )
            stack.callback(worker.kill)
            workers.append(worker)
        for worker, log in zip(workers, logs, strict=True):
            if worker.wait(timeout):
                raise subprocess.CalledProcessError(worker.returncode, worker.args)
            log.seek(0)
        return [log.read() for log in logs]


def join(address, rank, *, devices):
    """Joins the other process, with `devices` CPU devices in each."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,  # By default it binds every interface.
        initialization_timeout=120,
    )

"""Real worker processes on loopback."""

import contextlib
import json
import socket
import subprocess
import sys
import time

from tests import support


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextlib.contextmanager
def started(arguments, folder, **variables):
    """A Python process in `folder`, which logs to `output` there and is killed on the way out."""
    folder.mkdir(exist_ok=True)
    with (folder / "output").open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=folder,
            env=support.environment(**variables),
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    process.output = (folder / "output").read_text
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def two_workers(arguments, folder):
    """Each has a working folder of its own, as if on its own machine."""
    cluster = {"worker": [f"127.0.0.1:{port}" for port in _free_ports(2)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(started(arguments, folder / str(i), TF_CONFIG=json.dumps(config)))
            for i, config in enumerate(configs)
        ]


def succeed(*processes):
    for process in processes:
        assert process.wait(400) == 0, process.output()[-3000:]


def wait_for(condition, *processes):
    deadline = time.monotonic() + 400
    while not condition():
        for process in processes:
            assert process.poll() is None and time.monotonic() < deadline, process.output()[-3000:]
        time.sleep(0.02)

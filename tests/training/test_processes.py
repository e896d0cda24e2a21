"""Runs that are killed from outside, alone and as two workers."""

import signal
import time

import pytest

from tests import workers
from tests.support import assert_same_weights
from tests.training import runs

pytestmark = [pytest.mark.tensorflow, pytest.mark.slow]

DIES_IN_MID_WRITE = """
import os, signal, sys
import numpy as np
from keras_transformer.cli.main import main

def savez(path, *arrays, real=np.savez, **named):
    real(path, *arrays, **named)
    if path.name.endswith("016.npz"):
        os.truncate(path, 999)
        os.kill(os.getpid(), signal.SIGKILL)

np.savez = savez
main(sys.argv[1:])
"""


def newest(run):
    return max(runs.checkpoint_steps(run), default=0)


def test_a_run_killed_again_and_again_ends_with_the_same_weights(tmp_path):
    alone, run = tmp_path / "alone", tmp_path / "run"
    flags = ["--steps", 150, "--eval-steps", 50, "--subword-dropout", 0.2]
    command = runs.command(tmp_path, *flags, "--out", run)
    # These settings are the command's own, which it cannot apply once Keras is imported.
    tuned = {"TF_CPU_ALLOCATOR_USE_BFC": "1", "TF_ENABLE_ONEDNN_OPTS": "1"}
    with workers.started(runs.command(tmp_path, *flags, "--out", alone), tmp_path / "a") as other:
        with workers.started(["-c", DIES_IN_MID_WRITE, *command[2:]], tmp_path, **tuned) as process:
            assert process.wait(400) == -signal.SIGKILL
        workers.succeed(other)
    assert newest(run) == 12
    for number, step in ((signal.SIGTERM, 20), (signal.SIGKILL, 70)):
        with workers.started(command, tmp_path) as process:
            workers.wait_for(lambda step=step: newest(run) >= step, process)
            process.send_signal(number)
            assert process.wait(100) == -number
        assert (f"saved at step {newest(run)}." in process.output()) == (number == signal.SIGTERM)
    without_settings = [*command[: command.index("--config")], "--out", run]
    with workers.started(without_settings, tmp_path) as process:
        workers.succeed(process)
    assert "subword_dropout=0.2" in process.output()
    assert "Resuming from step" in process.output()
    assert_same_weights(runs.weights(run), runs.weights(alone), 1e-6)
    assert not list(run.rglob(".partial*"))


def test_when_a_worker_dies_the_other_exits_and_a_restart_resumes(tmp_path):
    dev = ["--dev-pairs", tmp_path / "pairs.tsv", "--no-hold-out-dev", "--eval-steps", 40]
    command = runs.command(tmp_path, "--minutes", 0.2, *dev, "--out", "run")
    run = tmp_path / "0" / "run"
    with workers.two_workers([*command, "--strategy", "multi-worker"], tmp_path) as (chief, other):
        workers.wait_for(lambda: newest(run) >= 8, chief, other)
        other.kill()
        killed = time.monotonic()
        assert chief.wait(200) != 0
        assert time.monotonic() - killed < 90
    assert "Lost contact with another worker" in chief.output()
    assert "Traceback" not in chief.output()
    step = newest(run)
    with workers.two_workers(command, tmp_path) as processes:
        workers.succeed(*processes)
    endings = {line for p in processes for line in p.output().splitlines() if "Finished" in line}
    assert all(f"Resuming from step {step}\n" in process.output() for process in processes)
    assert endings == {f"Finished at step {newest(run)}."}
    assert runs.log(run)[-1]["minutes"] >= 0.2 and "val_bleu" in runs.log(run)[-1]
    assert [path.name for path in (tmp_path / "1").iterdir()] == ["output"]

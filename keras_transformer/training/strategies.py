"""The strategy that `--strategy` names."""

import json
import os
from typing import Any

from keras_transformer.backend.tensors import NAME
from keras_transformer.errors import InputError


def make_strategy(name: str) -> Any:
    """`"auto"` takes the workers in `TF_CONFIG`, or else all GPUs, or else the one device."""
    workers = _workers_in_tf_config()
    if name == "auto" and workers > 1:
        name = "multi-worker"
    if NAME != "tensorflow":
        if name != "auto":
            raise InputError(f"--strategy {name} needs the TensorFlow backend, not {NAME}.")
        return None
    import tensorflow as tf

    if name == "multi-worker":
        if not workers:
            raise InputError("--strategy multi-worker needs the cluster in the TF_CONFIG variable.")
        return tf.distribute.MultiWorkerMirroredStrategy()
    if name == "mirrored" or len(tf.config.list_physical_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    return tf.distribute.get_strategy()


def _workers_in_tf_config() -> int:
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        jobs = config.get("cluster", {})
        if "ps" in jobs:
            raise InputError(
                "TF_CONFIG lists parameter servers, and ParameterServerStrategy is not supported. "
                "List only workers."
            )
        workers = {job: jobs[job] for job in ("chief", "worker") if job in jobs}
        if workers:
            workers[config["task"]["type"]][config["task"]["index"]]
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(
            'TF_CONFIG must be JSON such as {"cluster": {"worker": ["a:2222", "b:2222"]}, '
            '"task": {"type": "worker", "index": 0}}, with a task that is in the cluster.'
        ) from None
    return sum(map(len, workers.values()))

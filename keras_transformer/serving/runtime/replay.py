"""A script that loads an export and runs requests, in a process that never imports this package.

`verify` runs it as `python -P replay.py JOB RESULT`, two pickle files of plain data.
"""

import pickle
import runpy
import sys
import time
from pathlib import Path
from typing import Any


def replay(folder: str, ops: list[str], runs: list[tuple[Any, Any]]) -> dict[str, Any]:
    """The ops that are missing, or the error, or else each run's outputs and seconds."""
    api = runpy.run_path(str(Path(__file__).with_name("session.py")))
    if missing := [op for op in ops if not api["is_registered"](op)]:
        return {"missing": missing}
    try:
        session, load_seconds = _timed(api["Session"], folder)
        return {"load_seconds": load_seconds, "runs": [_timed(session.run, *run) for run in runs]}
    except api["SessionError"] as error:
        return {"error": str(error)}


def _timed(function: Any, *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


if __name__ == "__main__":
    job, result = map(Path, sys.argv[1:])
    result.write_bytes(pickle.dumps(replay(**pickle.loads(job.read_bytes()))))

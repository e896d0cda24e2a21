"""The names of an export's signatures and files, and a folder that appears whole."""

import contextlib
import errno
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from keras_transformer.errors import InputError
from keras_transformer.paths import PARTIAL, sync

FORMAT_VERSION = 2

DEFAULT = "serving_default"
SIGNATURES = (DEFAULT, "n_best", "with_options", "sample", "score", "tokens")

GRAPH = Path("saved_model.pb")
VARIABLES = Path("variables") / "variables"  # The start of their files' names.
CARD = Path("assets.extra") / "model_card.json"
# Where the server looks for these two.
WARM_UP = Path("assets.extra") / "tf_serving_warmup_requests"
BATCHING = Path("batching_params.pbtxt")


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Gives a folder to fill, which then takes the name `folder` in one step."""
    taken = InputError(f"{folder} already exists. Give a folder that is new or empty.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise taken
    final = folder.resolve()
    staged = final.with_name(f"{PARTIAL}{uuid.uuid4().hex}")
    staged.mkdir(parents=True)
    try:
        yield staged
        for written in (*staged.rglob("*"), staged):
            sync(written)
        staged.rename(final)  # This replaces an empty folder, and no other.
        sync(final.parent)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            raise taken from error
        raise
    finally:
        shutil.rmtree(staged, ignore_errors=True)

"""Libraries that only some files or languages need."""

import importlib
from typing import Any

from keras_transformer.errors import InputError


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    """Imports `module`, or says how to install the extra that has it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f"{needed_by} needs {module.removesuffix('.parquet')}. In a clone of this project, "
            f'run `pip install ".[{extra}]"`.'
        ) from None

"""The `keras-transformer` command, which starts before Keras is imported.

Importing the package imports Keras and TensorFlow. The command puts that off, to answer `--help`
at once, to set TensorFlow up first, and to call an export without either.
"""

import importlib.util
import sys


def put_off_the_api() -> None:
    """Imports the package without its `__init__.py`, which `cli.startup.library` runs if needed."""
    spec = importlib.util.find_spec("keras_transformer")
    assert spec is not None
    sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))


def main() -> int:
    put_off_the_api()
    from keras_transformer.cli import main as command

    return command.main()


if __name__ == "__main__":
    raise SystemExit(main())

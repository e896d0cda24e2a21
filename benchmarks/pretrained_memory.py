"""Measures the peak memory of `keras-transformer import` on Linux, above that of its libraries."""

import argparse
import importlib
import resource
import time
import zipfile

from keras_transformer.cli import import_
from keras_transformer.cli.startup import library, tuned_and_quiet

MIB = 2**20


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    import_.add_arguments(parser)
    arguments = parser.parse_args()
    library()
    for module in ("huggingface_hub", "safetensors"):
        importlib.import_module(module)
    libraries, start = peak_bytes(), time.perf_counter()
    import_.run(arguments)
    extra, seconds = peak_bytes() - libraries, time.perf_counter() - start
    with zipfile.ZipFile(arguments.out) as saved:
        weights = saved.getinfo("model.weights.h5").file_size
    print(f"libraries {libraries / MIB:.0f} MiB, weights {weights / MIB:.0f} MiB, {seconds:.0f} s")
    print(f"peak above the libraries: {extra / MIB:.0f} MiB, {extra / weights:.2f} x the weights")


if __name__ == "__main__":
    with tuned_and_quiet():  # As the command runs.
        main()

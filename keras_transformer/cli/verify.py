"""Check that TF Serving could load an export and answer from it, and time it."""

import argparse

from keras_transformer.cli.startup import library


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("export", metavar="EXPORT", help="a version, or the folder of versions")
    parser.add_argument(
        "--repeats", type=int, default=5, metavar="N", help="timed runs of each (default: 5)"
    )


def run(arguments: argparse.Namespace) -> None:
    seen = library().verify_export(arguments.export, arguments.repeats)
    print(f"Loaded {seen.path} in {seen.load_seconds:.1f} s.")
    print(f"{'signature':<16}{'rows':>5}{'warm-up':>11}{'latency':>13}")
    for name, seconds in seen.seconds.items():
        rows, first = len(next(iter(seen.outputs[name].values()))), seen.first_seconds[name]
        print(f"{name:<16}{rows:>5}{first:>9.1f} s{1000 * seconds:>10.1f} ms")
    print(f"OK: every signature answered, and the stock server links all {len(seen.ops)} ops.")

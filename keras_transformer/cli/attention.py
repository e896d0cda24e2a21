"""Draw where a model looks as it translates one sentence."""

import argparse

__all__: list[str] = []


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass

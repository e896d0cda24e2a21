"""Keras's stateless scopes, in which other values stand in for a model's variables."""

from collections.abc import Iterable
from typing import Any

import keras
from keras.src.backend.common import stateless_scope  # No public call gives the open scope.


def open_scope() -> Any:
    return stateless_scope.get_stateless_scope()


def nested_scope(values: Iterable[tuple[keras.Variable, Any]], kind: Any = None) -> Any:
    """A scope with these values, as they are, on top of those of the one that is open.

    Keras's own would forget the outer ones, and convert the new ones to their variables' dtypes.
    """
    scope = (kind or keras.StatelessScope)(collect_losses=True, initialize_variables=False)
    if outer := open_scope():
        scope.state_mapping.update(outer.state_mapping)
    for update in values:
        scope.add_update(update)
    return scope

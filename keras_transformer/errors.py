"""The errors and warnings that the package raises on purpose."""

__all__ = ["DataWarning", "DecodingWarning", "ExportError", "InputError", "TrainingError"]


class InputError(ValueError):
    """A file, setting or argument cannot be used. The message names the cause and the cure."""


class TrainingError(RuntimeError):
    """A run cannot go on. Its last good checkpoint is intact."""


class ExportError(RuntimeError):
    """An export did not answer as its model does, and was not published."""


class DataWarning(UserWarning):
    """Some of the user's text was skipped or cut."""


class DecodingWarning(UserWarning):
    """A graph decodes slowly, or its answers depend on padding."""

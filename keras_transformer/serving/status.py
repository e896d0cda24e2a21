"""The codes in an export's `status` output."""

import enum

__all__ = ["Status"]


class Status(enum.IntEnum):
    """What happened to one row of a request. No status fails the request or touches other rows."""

    OK = 0
    EMPTY = 1  # There was nothing to translate, and the answer is blank.
    SOURCE_CUT = 2  # Only the first `max_source_length` tokens were read.
    INVALID_UTF8 = 3  # The bad bytes were read as U+FFFD.

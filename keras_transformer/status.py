"""The codes in an export's `status` output."""

import enum


class Status(enum.IntEnum):
    """What happened to one row of a request. No status fails the request or touches other rows.

    Attributes:
        OK: All is well.
        EMPTY: There was nothing to translate, and the answer is blank.
        SOURCE_CUT: Only the start of the source was read, up to its limit in bytes or tokens.
        INVALID_UTF8: The bad bytes were read as U+FFFD.
        NUL: Each NUL was read as a space.
        BAD_INPUT: An option or id is out of range, a prefix or target is too long, or a feature
            is not finite. The answer is blank.
        OVER_LIMIT: The rows before this one used up the request's limit. The answer is blank:
            send the row again.
        NO_ANSWER: The model gave no output a finite score. The answer is blank.
    """

    OK = 0
    EMPTY = 1
    SOURCE_CUT = 2
    INVALID_UTF8 = 3
    NUL = 4
    BAD_INPUT = 5
    OVER_LIMIT = 6
    NO_ANSWER = 7

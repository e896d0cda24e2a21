"""A count of what was left out of a corpus, for a warning that points to the first few."""

_NAMED = 5


class Skipped:
    """Prints as the first few numbers that were added, such as `1, 4, 7, 10, 13, ...`."""

    def __init__(self) -> None:
        self.count = 0
        self._first: list[str] = []

    def add(self, number: int) -> None:
        self.count += 1
        if self.count <= _NAMED:
            self._first.append(str(number))

    def __str__(self) -> str:
        return ", ".join(self._first) + (", ..." if self.count > _NAMED else "")

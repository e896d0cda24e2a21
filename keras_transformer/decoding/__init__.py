"""Search, and the cached step that it runs on."""

__all__: list[str] = []

"""The one seam where Keras's backends are told apart."""

__all__: list[str] = []

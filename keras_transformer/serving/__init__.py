"""SavedModels for TF Serving: writing, checking and calling them."""

__all__: list[str] = []

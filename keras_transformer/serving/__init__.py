"""SavedModels for TF Serving: writing, checking and calling them."""

"""Loading an export and calling it, as TF Serving does."""

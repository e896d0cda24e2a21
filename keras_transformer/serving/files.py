"""The names of an export's signatures and files."""

from pathlib import Path

FORMAT_VERSION = 2

DEFAULT = "serving_default"
SIGNATURES = (DEFAULT, "n_best", "with_options", "sample", "score", "tokens")

GRAPH = Path("saved_model.pb")
VARIABLES = Path("variables") / "variables"  # The start of their files' names.
CARD = Path("assets.extra") / "model_card.json"
# Where the server looks for these two.
WARM_UP = Path("assets.extra") / "tf_serving_warmup_requests"
BATCHING = Path("batching_params.pbtxt")

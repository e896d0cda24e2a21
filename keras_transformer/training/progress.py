"""Where a run stands, and what follows from that: its learning rate, and whether it is over."""

import dataclasses
import math

from keras_transformer.fitting.schedule import WarmupSchedule
from keras_transformer.training.recipe import Recipe

Row = dict[str, float]  # One evaluation, as in `log.csv`.

_MOST_WARMUP = 0.3  # Of an annealed run.


def score_in(row: Row, metric: str) -> float | None:
    """The dev score, signed so that higher is better; None without a dev set."""
    score = row.get(f"val_{metric}")
    return -score if score is not None and metric == "loss" else score


@dataclasses.dataclass
class Progress:
    """The step also fixes the position in the data. Checkpoints store these fields by name."""

    step: int = 0
    seconds: float = 0.0
    best: float | None = None  # The highest `score_in` of the history.
    stale: int = 0  # Evaluations since then.
    history: list[Row] = dataclasses.field(default_factory=list)

    def add(self, row: Row, metric: str) -> bool:
        """Notes an evaluation, and tells whether its dev score is as good as any before."""
        self.history.append(row)
        if (score := score_in(row, metric)) is None:
            return False
        best = -math.inf if self.best is None else self.best
        self.stale = 0 if score > best else self.stale + 1
        self.best = max(score, best)
        return score >= best


@dataclasses.dataclass(frozen=True)
class Budget:
    """How long a run is, in steps or in time, and how it divides into evaluations."""

    recipe: Recipe
    batches_per_epoch: int

    def steps_in(self, epochs: float) -> int:
        return math.ceil(epochs * self.batches_per_epoch / self.recipe.accumulation)

    def epochs_at(self, step: int) -> float:
        return step * self.recipe.accumulation / self.batches_per_epoch

    @property
    def eval_steps(self) -> int:
        return self.recipe.eval_steps or min(max(self.steps_in(1), 100), 5000)

    @property
    def steps(self) -> int | None:
        """None for a budget in minutes."""
        unit, amount = self.recipe.budget
        return {"steps": int(amount), "epochs": self.steps_in(amount)}.get(unit)

    def spent(self, progress: Progress) -> float:
        """From 0 to 1."""
        if self.steps is None:
            return min(progress.seconds / 60 / self.recipe.budget[1], 1.0)
        return min(progress.step / self.steps, 1.0)

    def out_of_patience(self, progress: Progress) -> bool:
        return progress.stale >= (self.recipe.patience or math.inf)

    def is_over(self, progress: Progress) -> bool:
        return self.spent(progress) >= 1 or self.out_of_patience(progress)

    def rate(self, progress: Progress) -> float:
        """The learning rate of the next update."""
        recipe, spent = self.recipe, self.spent(progress)
        if recipe.schedule == "inverse_sqrt":
            return float(WarmupSchedule(recipe.learning_rate, recipe.warmup_steps)(progress.step))
        warm = min(max((progress.step + 1) / recipe.warmup_steps, spent / _MOST_WARMUP), 1.0)
        cooled = max(spent - _MOST_WARMUP, 0.0) / (1 - _MOST_WARMUP)
        return recipe.learning_rate * warm * (1 + math.cos(math.pi * cooled)) / 2


def logged_as_over(rows: list[Row], recipe: Recipe, metric: str) -> bool:
    """Whether a run's log shows that it reached its end. That needs neither data nor model."""
    if not rows:
        return False
    last, progress = rows[-1], Progress(int(rows[-1]["step"]), rows[-1]["minutes"] * 60)
    for row in rows:
        progress.add(row, metric)
    batches_per_epoch = round(last["step"] * recipe.accumulation / last["epoch"])
    return Budget(recipe, batches_per_epoch).is_over(progress)

"""How long a run is, in steps or in time, and how it divides into evaluations."""

import dataclasses
import math

from keras_transformer.training.checkpoints import Progress
from keras_transformer.training.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Budget:
    recipe: Recipe
    batches_per_epoch: int

    def steps_in(self, epochs: float) -> int:
        return math.ceil(epochs * self.batches_per_epoch / self.recipe.accumulation)

    def epochs_at(self, step: int) -> float:
        return step * self.recipe.accumulation / self.batches_per_epoch

    @property
    def eval_steps(self) -> int:
        return self.recipe.eval_steps or min(max(self.steps_in(1), 100), 5000)

    def spent(self, progress: Progress) -> float:
        """From 0 to 1."""
        unit, amount = self.recipe.budget
        if unit == "minutes":
            return min(progress.seconds / 60 / amount, 1.0)
        return min(progress.step / (amount if unit == "steps" else self.steps_in(amount)), 1.0)

    def out_of_patience(self, progress: Progress) -> bool:
        return progress.stale >= (self.recipe.patience or math.inf)

    def is_over(self, progress: Progress) -> bool:
        return self.spent(progress) >= 1 or self.out_of_patience(progress)

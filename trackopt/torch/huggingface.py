"""A callback for Hugging Face's `Trainer`."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

__all__ = ["EvalPointCallback"]


class EvalPointCallback(TrainerCallback):
    """Makes `Trainer` save and end on the point to evaluate, where that is not the one that trains.

    `Trainer` itself calls `optimizer.train()` before each forward pass and `optimizer.eval()` before it
    evaluates, but would save the query point. An optimizer that needs this callback adds it by itself.
    """

    @classmethod
    def add_to(cls, trainer: Any) -> None:
        if not any(isinstance(callback, cls) for callback in trainer.callback_handler.callbacks):
            trainer.add_callback(cls())

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if control.should_save or control.should_training_stop:
            kwargs["optimizer"].eval()

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # Not on_train_end: by then the best checkpoint's weights may have been loaded.
        kwargs["optimizer"].eval()

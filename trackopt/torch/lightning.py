"""A callback for Lightning."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from trackopt.torch._optimizer import Optimizer

__all__ = ["EvalPointCallback"]


class EvalPointCallback(Callback):
    """Makes Lightning validate, test, predict, save and end on the point to evaluate, for IGT and AutoBayes."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # on_save_checkpoint is too late, and is not called for checkpoints of the weights alone.
        self._hook = pl_module.register_state_dict_pre_hook(_BeforeSaving(trainer))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if "_hook" in vars(self):
            vars(self).pop("_hook").remove()

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        for optimizer in _ours(trainer):
            optimizer.train()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _evaluate(trainer)

    def on_exception(self, trainer: Trainer, *args: Any) -> None:
        _evaluate(trainer)

    on_validation_start = on_test_start = on_predict_start = on_train_end = on_train_epoch_end


class _BeforeSaving:
    """A hook on the model. A copy of the model is not being trained, so its copy of the hook does nothing."""

    def __init__(self, trainer: Trainer | None = None) -> None:
        self.trainer = trainer

    def __call__(self, *args: Any) -> None:
        if self.trainer is not None:
            _evaluate(self.trainer)

    def __reduce__(self) -> tuple[Any, ...]:
        return _BeforeSaving, ()


def _ours(trainer: Trainer) -> list[Optimizer]:
    return [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, Optimizer)]


def _evaluate(trainer: Trainer) -> None:
    for optimizer in _ours(trainer):
        optimizer.eval()

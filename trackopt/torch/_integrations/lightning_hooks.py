"""The hooks of Lightning's callback. Lightning comes as two packages, and each needs its own `Callback` as a base."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import nn
from torch.utils.hooks import RemovableHandle


class _Trainer(Protocol):
    """What the hooks read of either package's `Trainer`."""

    @property
    def global_step(self) -> int: ...
    @property
    def optimizers(self) -> Sequence[object]: ...


class EvalPointHooks:
    @classmethod
    def add_to(cls, trainer: Any) -> None:
        """Add the callback to a trainer that lacks it. The fit may already be under way."""
        if not any(isinstance(callback, EvalPointHooks) for callback in trainer.callbacks):
            # The lr finder swaps the callbacks for a while, so the trainer keeps ours to be added again.
            callback = vars(trainer).setdefault("_eval_point_callback", cls())
            trainer.callbacks.append(callback)
            callback.on_fit_start(trainer, trainer.lightning_module)
            callback.on_train_batch_start(trainer)

    def __init__(self) -> None:
        self._hook = _BeforeSaving()
        self._handles: list[RemovableHandle] = []

    def on_fit_start(self, trainer: _Trainer, pl_module: nn.Module) -> None:
        # on_save_checkpoint is too late, and is not called for checkpoints of the weights alone.
        self.teardown(trainer, pl_module, "fit")
        self._hook = _BeforeSaving(trainer)
        self._handles = [module.register_state_dict_pre_hook(self._hook) for module in pl_module.modules()]

    def teardown(self, trainer: _Trainer, pl_module: nn.Module, stage: str) -> None:
        while self._handles:
            self._handles.pop().remove()

    def on_train_batch_start(self, trainer: _Trainer, *args: object) -> None:
        self._hook.unfinished_step = trainer.global_step
        _switch_optimizers(trainer, training=True)

    def on_train_batch_end(self, *args: object) -> None:
        self._hook.unfinished_step = None

    def on_train_epoch_end(self, trainer: _Trainer, pl_module: nn.Module) -> None:
        _switch_optimizers(trainer, training=False)

    def on_exception(self, trainer: _Trainer, *args: object) -> None:
        self.on_train_batch_end()
        _switch_optimizers(trainer, training=False)

    on_validation_start = on_test_start = on_predict_start = on_train_end = on_train_epoch_end


class _BeforeSaving:
    """A hook on the model. A copy of the model is not being trained, so its copy of the hook does nothing."""

    def __init__(self, trainer: _Trainer | None = None) -> None:
        self.trainer = trainer
        self.unfinished_step: int | None = None  # until this step is over, gradients need the query point

    def __call__(self, *args: object) -> None:
        if self.trainer is not None and self.trainer.global_step != self.unfinished_step:
            _switch_optimizers(self.trainer, training=False)

    def __reduce__(self) -> tuple[object, ...]:
        return _BeforeSaving, ()


def _switch_optimizers(trainer: _Trainer, *, training: bool) -> None:
    """Call `train` or `eval` on each optimizer that has both."""
    for optimizer in trainer.optimizers:
        if hasattr(optimizer, "train") and hasattr(optimizer, "eval"):
            if training:
                optimizer.train()
            else:
                optimizer.eval()

"""The hooks of Lightning's callback. Lightning comes as two packages, and each needs its own `Callback` as a base."""

from typing import Any


class EvalPointHooks:
    @classmethod
    def add_to(cls, trainer: Any) -> None:
        if not any(isinstance(callback, EvalPointHooks) for callback in trainer.callbacks):
            # The same one again, if the lr finder has swapped the callbacks. The fit may be under way.
            trainer.callbacks.append(callback := vars(trainer).setdefault("_eval_point_callback", cls()))
            callback.on_fit_start(trainer, trainer.lightning_module)
            callback.on_train_batch_start(trainer)

    def __init__(self) -> None:
        self._hook = _BeforeSaving()
        self._handles: list[Any] = []

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        # on_save_checkpoint is too late, and is not called for checkpoints of the weights alone.
        self.teardown(trainer, pl_module, "fit")
        self._hook = _BeforeSaving(trainer)
        self._handles = [module.register_state_dict_pre_hook(self._hook) for module in pl_module.modules()]

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        while self._handles:
            self._handles.pop().remove()

    def on_train_batch_start(self, trainer: Any, *args: Any) -> None:
        self._hook.unfinished_step = trainer.global_step
        for optimizer in _ours(trainer):
            optimizer.train()

    def on_train_batch_end(self, *args: Any) -> None:
        self._hook.unfinished_step = None

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        _evaluate(trainer)

    def on_exception(self, trainer: Any, *args: Any) -> None:
        self.on_train_batch_end()
        _evaluate(trainer)

    on_validation_start = on_test_start = on_predict_start = on_train_end = on_train_epoch_end


class _BeforeSaving:
    """A hook on the model. A copy of the model is not being trained, so its copy of the hook does nothing."""

    def __init__(self, trainer: Any = None) -> None:
        self.trainer = trainer
        self.unfinished_step: int | None = None  # while it lasts, gradients need the query point

    def __call__(self, *args: Any) -> None:
        if self.trainer is not None and self.trainer.global_step != self.unfinished_step:
            _evaluate(self.trainer)

    def __reduce__(self) -> tuple[Any, ...]:
        return _BeforeSaving, ()


def _ours(trainer: Any) -> list[Any]:
    return [optimizer for optimizer in trainer.optimizers if hasattr(optimizer, "train") and hasattr(optimizer, "eval")]


def _evaluate(trainer: Any) -> None:
    for optimizer in _ours(trainer):
        optimizer.eval()

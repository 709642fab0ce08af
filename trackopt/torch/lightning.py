"""A callback for Lightning."""

from lightning.pytorch import Callback

from trackopt.torch._integrations.lightning_hooks import EvalPointHooks

__all__ = ["EvalPointCallback"]


class EvalPointCallback(EvalPointHooks, Callback):
    """Makes Lightning validate, test, predict, save and end on the point to evaluate.

    An optimizer that needs this callback adds it by itself.
    """

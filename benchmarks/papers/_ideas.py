"""The papers' tracking and transport, in forms that fit other rules. They are on trial, and not in the library."""

from dataclasses import dataclass
from typing import Any

import trackopt
from trackopt._recipe.passes import Assign, Update
from trackopt._recipe.recipe import Recipe, own
from trackopt.rules.wrappers import Wrapper


@dataclass(frozen=True)
class TrackingSOAP(trackopt.SOAP):
    """With NAT in the place of Adam."""

    def adapt(self, xp: Any, k: Any, x: Any, g: Any, s: Any) -> Any:
        before = s.m
        super().adapt(xp, k, x, g, s)
        s.r = s.r + (s.m - before) / (xp.sqrt(s.v) + self.eps)
        return x


@dataclass(frozen=True)
class Transported(Wrapper):
    """Takes the gradient `lead` steps ahead, as IGT does."""

    rule: trackopt.Rule
    lead: float = 3.0

    def wrap(self, inner: Recipe) -> Recipe:
        return inner._replace(
            slots={"move": trackopt.Slot(), **inner.slots},
            scratch=("held", *inner.scratch),
            step=inner.around([Assign(self.hold)], own(Update(self.update))),
            point=own(Update(lambda xp, k, x, g, s: x - self.lead * s.move)),
        )

    def hold(self, xp: Any, k: Any, x: Any, g: Any, s: Any) -> None:
        s.held = x

    def update(self, xp: Any, k: Any, x: Any, g: Any, s: Any) -> Any:
        last, s.move = s.move, x - s.held
        return x + self.lead * (s.move - last)

"""The papers' tracking and transport, in forms that fit other rules. They are on trial, and not in the library."""

from dataclasses import dataclass

import trackopt
from trackopt._recipe.passes import Scope
from trackopt.backends.arrays import Array, Namespace


@dataclass(frozen=True)
class TrackingSOAP(trackopt.SOAP):
    """With NAT in the place of Adam."""

    def adapt(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        before = s.m
        super().adapt(xp, k, x, g, s)
        s.r = s.r + (s.m - before) / (xp.sqrt(s.v) + self.eps)
        return x


@dataclass(frozen=True)
class Transported(trackopt.Wrapper):
    """Takes the gradient `lead` steps ahead, as IGT does."""

    rule: trackopt.Rule
    lead: float = 3.0

    own_slots = ("move",)
    scratch = ("held",)

    @property
    def before(self) -> list[trackopt.Update]:
        return [trackopt.Update(self.hold)]

    def hold(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        s.held = x
        return x

    def point(self, xp: Namespace, k: Scope, x: Array, s: Scope) -> Array:
        return x - self.lead * s.move

    def update(self, xp: Namespace, k: Scope, x: Array, g: Array, s: Scope) -> Array:
        last, s.move = s.move, x - s.held
        return x + self.lead * (s.move - last)

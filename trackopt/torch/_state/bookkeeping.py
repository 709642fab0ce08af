"""The keys of a parameter group that are not hyperparameters.

They are kept in the groups because torch's tools preserve no other top-level key of a checkpoint.
"""

from trackopt._state.keys import FORMAT
from trackopt.torch._groups.group import Options
from trackopt.torch._groups.template import Template

RULE_KEY = "trackopt_rule"  # the name of the group's rule
FORMAT_KEY = "trackopt_format"
CHOICE_KEY = "trackopt_choice"  # the rule's place among the optimizer's rules; absent for the first
ROUTE_KEY = "route"  # the group's label under `Routed`
# These hold positions in a saved group. They tell a residual or an entry that was lost from one that never existed.
HALF_KEY = "trackopt_half"
STATELESS_KEY = "trackopt_stateless"


def bookkeeping(template: Template) -> Options:
    """The values that a new group starts with."""
    options: Options = {RULE_KEY: template.name, FORMAT_KEY: FORMAT}
    if template.recipe.point:
        options["training"] = True
        options[STATELESS_KEY] = []  # a flattened distributed checkpoint gives back only the keys of a live group
    if template.recipe.restart:
        options["refreshed"] = False
    return options


def add_missing_bookkeeping(options: Options, template: Template) -> None:
    for key, value in bookkeeping(template).items():
        options.setdefault(key, value)

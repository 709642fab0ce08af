"""Writes `trackopt/torch/_named.pyi` from the rules: `python -m tests.torch_front.stub`."""

import inspect
import re
from dataclasses import fields
from pathlib import Path

from trackopt.torch import _named

PATH = Path(_named.__file__).with_suffix(".pyi")
HEADER = """# Written by `python -m tests.torch_front.stub`, for editors and type checkers.
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, Literal

from torch import Tensor
from torch.nn import Module
from torch.optim.optimizer import ParamsT

from trackopt import Axes, Rule
from trackopt.torch._optimizer import Optimizer

class Named(Optimizer):
    rule_type: ClassVar[type[Rule]]
"""


def spelled(field):
    if field.name == "lr":
        return "float | Tensor" + " | None" * (field.default is None)
    text = inspect.formatannotation(field.type)
    text = re.sub(r"^Optional\[(.*)]$", r"\1 | None", text)  # as Python 3.14 spells it
    return (
        text.replace("collections.abc.", "")
        .replace("typing.", "")
        .replace("trackopt._protocol.rule.", "")
        .replace("trackopt._recipe.axes.", "")
    )


def class_of(kind):
    types = {
        "params": "ParamsT | Module",
        "rest": "Rule | None",
        "module": "Module | None",
        "compact": "bool",
        "foreach": "bool | None",
        "fused": "bool | None",
        "capturable": "bool",
        "differentiable": "bool",
        **{f.name: spelled(f) for f in fields(kind.rule_type)},
    }
    arguments = ["self"]
    for name, parameter in inspect.signature(kind).parameters.items():
        arguments += ["*"] * (parameter.kind is parameter.KEYWORD_ONLY and "*" not in arguments)
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        arguments.append(f"{name}: {types[name]}{default}")
    summary = kind.rule_type.__doc__.partition("\n")[0].replace('"', "'")
    return (
        f'\nclass {kind.__name__}(Named):\n    """{summary}"""\n    def __init__({", ".join(arguments)}) -> None: ...\n'
    )


def stub():
    return HEADER + "".join(class_of(kind) for kind in _named.Named.__subclasses__())


if __name__ == "__main__":
    PATH.write_text(stub())

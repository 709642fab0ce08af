"""The code's imports go one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[2]
FILES = {
    ".".join(("trackopt", *path.relative_to(ROOT).with_suffix("").parts))
    .replace("trackopt.trackopt", "trackopt")
    .removesuffix(".__init__"): path
    for folder in ("trackopt", "backends")
    for path in (ROOT / folder).rglob("*.py")
}
ENGINE = ("backends.arrays", "backends.ir", "backends.cpu", "backends.cuda", "_recipe", "_data", "_step")
MAY_IMPORT = {
    "backends.arrays": (),
    "backends.ir": (),
    "backends.cpu": ENGINE[:2],
    "backends.cuda": ENGINE[:2],
    "_recipe": ENGINE[:1],
    "_data": ("backends.arrays", "_recipe"),
    "_step": ENGINE,
    "_functional": ENGINE,
    "_rule": (*ENGINE, "_functional"),
    "rules": ("backends.arrays", "_recipe", "_data", "_rule"),
}


def imports(module):
    """Also those inside functions and under TYPE_CHECKING."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {name if (name := f"{node.module}.{alias.name}") in FILES else node.module for alias in node.names}
    return found & FILES.keys()


def is_in(module, room):
    return f"{module}.".startswith(f"trackopt.{room}.")


def test_there_is_no_cycle():
    assert len(list(TopologicalSorter({module: imports(module) for module in FILES}).static_order())) == len(FILES) > 50


def test_each_room_imports_only_those_below_it():
    for room, others in MAY_IMPORT.items():
        used = {name for module in FILES if is_in(module, room) for name in imports(module)}
        assert not {name for name in used if not any(is_in(name, other) for other in (room, *others))}, room

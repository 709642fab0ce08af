"""The code's imports go one way, and the manual has every room."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[2]
FILES = {
    ".".join(("trackopt", *path.relative_to(ROOT).with_suffix("").parts))
    .replace("trackopt.trackopt", "trackopt")
    .removesuffix(".__init__"): path
    for folder in ("trackopt", "backends")
    for path in (ROOT / folder).rglob("*.py")
    if not path.is_relative_to(ROOT / "trackopt" / "backends")
}
LANGUAGE = ("backends.arrays", "backends.ir")
DATA = ("backends.arrays", "_recipe", "_state")
RULES = (*DATA, "_functional", "_protocol", "rules")
MAY_IMPORT = {
    "backends.arrays": (),
    "backends.ir": (),
    "backends.protocol": LANGUAGE,
    "backends.cpu": (*LANGUAGE, "backends.protocol"),
    "backends.cuda": (*LANGUAGE, "backends.protocol"),
    "backends.foreach": (*LANGUAGE, "backends.protocol"),
    "backends.xla": (*LANGUAGE, "backends.cpu"),
    "_recipe": LANGUAGE,
    "_state": DATA,
    "_engine": (*DATA, "backends"),
    "_functional": (*DATA, "backends.cpu", "backends.protocol", "_engine"),
    "_protocol": (*DATA, "_functional"),
    "rules": (*DATA, "_protocol"),
    "mixing": DATA,
    "_runs": RULES,
    "_linear": (*RULES, "backends.ir", "backends.cpu", "_engine", "_runs"),
    "_minimize": (*RULES, "_runs", "_linear"),
    "optax": (*RULES, "_engine"),
    "sklearn": (*RULES, "_runs", "_linear", "_minimize"),
    "torch": (*RULES, "backends.protocol", "_engine", "mixing"),
    "testing": (*RULES, "backends.cpu", "_engine", "torch"),
    "__main__": (*RULES, "testing"),
}


def tree_of(module):
    return ast.parse(FILES[module].read_text())


def imports(module):
    """Also those inside functions."""
    found = set()
    for node in ast.walk(tree_of(module)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {name if (name := f"{node.module}.{alias.name}") in FILES else node.module for alias in node.names}
    return found & FILES.keys()


def is_in(module, room):
    return f"{module}.".startswith(f"trackopt.{room}.")


def test_there_is_no_cycle():
    assert len(list(TopologicalSorter({module: imports(module) for module in FILES}).static_order())) == len(FILES) > 50


def test_no_import_hides_from_the_interpreter():
    assert not [module for module, path in FILES.items() if re.search(r"if TYPE_CHECKING", path.read_text())]


def test_every_module_is_in_a_room():
    homeless = {module for module in FILES if not any(is_in(module, room) for room in MAY_IMPORT)}
    assert homeless == {"trackopt", "trackopt.backends"}


def test_each_room_imports_only_those_before_it():
    for position, (room, others) in enumerate(MAY_IMPORT.items()):
        assert set(others) <= {"backends", *list(MAY_IMPORT)[: position + 1]}, room
        used = {name for module in FILES if is_in(module, room) for name in imports(module)}
        used -= {"trackopt"} if room in ("torch", "testing", "__main__") else set()  # they list the public rules
        assert not {name for name in used if not any(is_in(name, other) for other in (room, *others))}, room


def test_the_manual_names_every_room():
    manual = (ROOT / "docs" / "design.md").read_text()
    assert not [
        room for room in MAY_IMPORT if not re.search(rf"`(trackopt/)?{room.replace('.', '/')}(/|\.py)`", manual)
    ]


def test_only_the_schedule_walks_a_recipes_passes():
    """A wrapper also splices them, when it makes its recipe."""
    reads = re.compile(r"recipe\.step\b|getattr\((self\.)?recipe, ")
    found = {module for module, path in FILES.items() if reads.search(path.read_text())}
    assert found == {"trackopt._engine.schedule", "trackopt.rules.wrappers"}


def test_any_stays_rare():
    sources = [*FILES.values(), *(ROOT / "trackopt").rglob("*.pyi")]
    assert sum(bool(re.search(r"\bAny\b", line)) for path in sources for line in path.read_text().splitlines()) <= 250

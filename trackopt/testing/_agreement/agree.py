"""Runs a rule on every library, path and dtype, beside the reference on NumPy."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from trackopt._protocol.rule import Rule
from trackopt._recipe.checks import require_count
from trackopt._state.codecs import arithmetic_dtype
from trackopt._state.tree import Tree
from trackopt.backends.arrays import Namespace
from trackopt.backends.arrays.layout import ITEMSIZE
from trackopt.testing._agreement.compare import TOLERANCES, largest_error
from trackopt.testing._agreement.functions import described, first_wrong, is_lack
from trackopt.testing._agreement.problem import Problem
from trackopt.testing._agreement.trajectory import Snapshot, Trajectory
from trackopt.testing._libraries import KNOWN, Library, chosen_libraries, require_library

_MOST_KEPT_VALUES = 2**21  # over all steps. A larger reference run is repeated beside each path, to save memory.


class Lacking(AssertionError):
    """A library does not have something that a rule needs."""


class Agreement(NamedTuple):
    """One run that agreed with the reference.

    Attributes:
        library: The library's name.
        path: The way of stepping.
        dtype: The parameters' dtype.
        error: The largest error over all steps and leaves, on the scale of `TOLERANCES`.
    """

    library: str
    path: str
    dtype: str
    error: float


def assert_backends_agree(
    rule: Rule,
    params: Tree = None,
    *,
    steps: int = 8,
    dtypes: Iterable[str] | None = None,
    libraries: Sequence[Library | str | Namespace] | None = None,
    seed: int = 0,
) -> list[Agreement]:
    """Check a rule on every installed library, path and dtype.

    Each run must follow `step_reference` on NumPy, in its parameters, its state and its `eval_params`, and
    keep library, dtype and shape. A pure step must leave its inputs alone, give the same bits twice and
    return no memory of the gradients. A copy of the state, taken half way, must resume bit for bit.

    Backends share a rule's formula, so this cannot find a wrong one. Test that against an oracle.

    Args:
        rule: The rule.
        params: NumPy parameters, for a rule that needs certain shapes. By default a tree of awkward shapes
            and strides.
        steps: The length of each run.
        dtypes: The dtypes to run, where a library has them. By default all that any has.
        libraries: By default all of `installed_libraries()`. Each may be a name, or any array API namespace
            or its module's name. The functions of a library that is not one of ours are first compared with NumPy's,
            and any wrong one is a failure, even if this rule does not use it.
        seed: For parameters and gradients.

    Returns:
        The runs, each with its largest error.

    Raises:
        AssertionError: It names the library, path and dtype, and the first step and leaf that differ, and the first
            function that is wrong, with its smallest failing input. It is also raised for a library that is not
            installed or lacks what the rule needs, or a dtype that none of the libraries has.
    """
    chosen, steps = chosen_libraries(libraries), require_count("steps", steps)
    for library in chosen:
        for dtype in surveyed_dtypes(library):
            if wrong := first_wrong(library, dtype):
                raise AssertionError(f"on {library.name}, {wrong.text}")
    return agreements(rule, params, steps, dtypes, chosen, seed)


def why_rule_fails(rule: Rule, params: Tree) -> str | None:
    """What the first step raises on the NumPy reference, for which no other library is to blame."""
    try:
        problem = Problem(rule, params, few=True, seed=0)
        reference = Trajectory(problem, require_library("numpy"), "step_reference", "float32")
        list(reference.snapshots(1, check=False))
    except Exception as error:  # a user's rule can raise anything
        hint = ". A rule may use only the array API's functions, as in xp.sign(g)" if is_lack(error) else ""
        return described(error) + hint
    return None


def surveyed_dtypes(library: Library) -> list[str]:
    """A rule's runs would miss many faults of a library that we have not tested, such as one at 0 alone."""
    if library.name in KNOWN:
        return []
    return sorted({"float32", library.adapter.widest(library.like)} & set(library.adapter.dtypes()))


def agreements(
    rule: Rule, params: Tree, steps: int, dtypes: Iterable[str] | None, chosen: list[Library], seed: int = 0
) -> list[Agreement]:
    present = [dtype for dtype in ITEMSIZE if any(dtype in library.adapter.dtypes() for library in chosen)]
    if dtypes is None:
        dtypes = present
    elif isinstance(dtypes, str):
        dtypes = [dtypes]
    found: list[Agreement] = []
    for dtype in dtypes:
        if dtype not in TOLERANCES:
            raise ValueError(f"dtypes must be among {', '.join(TOLERANCES)}, not {dtype!r}")
        if dtype not in present:
            names = [library.name for library in chosen]
            raise AssertionError(f"nothing can be run in {dtype}, which none of {names} has")
        found += _agreements_in(dtype, chosen, rule, params, steps, seed)
    if not found:
        raise AssertionError("nothing was run: no dtype or no path was given")
    return found


def _agreements_in(
    dtype: str, libraries: list[Library], rule: Rule, params: Tree, steps: int, seed: int
) -> Iterator[Agreement]:
    numpy = require_library("numpy")
    # Without ml_dtypes NumPy has no bfloat16, and its float32 run is the same thing.
    reference_dtype = dtype if dtype in numpy.adapter.dtypes() else "float32"
    kept: dict[bool, list[Snapshot]] = {}  # the reference's runs on few leaves and on all
    for library in libraries:
        if dtype not in library.adapter.dtypes():
            continue
        few = not library.has_kernels
        problem = Problem(rule, params, few=few, seed=seed)
        for path in library.paths:
            expected: Iterable[Snapshot]
            if few in kept:
                expected = kept[few]
            else:
                reference = Trajectory(problem, numpy, "step_reference", reference_dtype)
                expected = reference.snapshots(steps, check=path == library.paths[0])
                if problem.size * steps <= _MOST_KEPT_VALUES:
                    expected = kept[few] = list(expected)
            try:
                with library.precision(dtype):
                    error = largest_error(Trajectory(problem, library, path, dtype), iter(expected), steps)
            except AssertionError as failure:
                if library.name not in KNOWN or not (wrong := first_wrong(library, arithmetic_dtype(dtype))):
                    raise
                raise AssertionError(f"{failure}. There {wrong.text}") from None
            except Exception as error_of_library:
                if library.name in KNOWN or not is_lack(error_of_library):
                    raise
                cause = described(error_of_library)
                raise Lacking(f"{library.name} lacks something that this rule needs: {cause}") from error_of_library
            yield Agreement(library.name, path, dtype, error)

"""Runs that each release has saved half way, and finished. `tests/data/release-*.zip` are never rewritten.

To write the archive of a release, run this file with that release's source first on the path:

    PYTHONPATH=path/to/release python tests/releases.py 0.2
"""

import contextlib
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import trackopt as to
import trackopt.optax
import trackopt.torch

DATA = Path(__file__).parent / "data"
BEFORE, AFTER = range(4), range(4, 7)  # the steps before the save, and after it
SHAPES = {"weight": (32, 33), "bias": (32,)}  # the weight is large enough to be compact


def is_matrix(path, x):
    return x.ndim == 2


def without_momentum():
    return {True: to.AdamW(0.01, (0.0, 0.99)), False: to.SGD(0.01)}


# For each case: a function that makes the rule, and whether the weights have half precision.
FIRST_CASES = {
    "AdaTrack": (lambda: to.AdaTrack(0.01), False),
    "half": (lambda: to.AdaTrack(0.01), True),
    "Tracked": (lambda: to.Tracked(to.RMSprop(0.01)), False),
    "AutoBayes": (lambda: to.AutoBayes(0.01), False),
}
CASES = {
    "0.1": FIRST_CASES,
    "0.2": {
        **FIRST_CASES,
        "compact": (lambda: to.Compact(to.Guarded(to.AdamW(0.01), 1.0)), True),
        "Averaged": (lambda: to.Guarded(to.Averaged(to.IGT(0.01))), False),
        "Averaged-compact": (lambda: to.Averaged(to.Compact(to.AdamW(0.01))), False),
        "ScheduleFree": (lambda: to.ScheduleFree(to.Routed(without_momentum(), is_matrix)), False),
    },
}


def numbers(seed):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape).astype(np.float32) / 16 for name, shape in SHAPES.items()}


def joined(tree):
    return np.concatenate([np.asarray(tree[name], np.float64).ravel() for name in SHAPES])


def in_numpy(seed, is_half):
    return {name: x.astype(np.float16 if is_half else np.float32) for name, x in numbers(seed).items()}


def in_jax(seed, is_half):
    return {name: jnp.asarray(x, jnp.bfloat16 if is_half else jnp.float32) for name, x in numbers(seed).items()}


def functional_steps(rule, state, params, times, gradients):
    for t in times:
        state, params = rule.step(state, params, gradients(t))
    return state, params


def chained(rule):
    return optax.chain(optax.scale_by_schedule(lambda count: 1 / (count + 1)), trackopt.optax.transform(rule))


def optax_steps(rule, state, params, times, is_half):
    for t in times:
        updates, state = chained(rule).update(in_jax(t, is_half), state, params)
        params = optax.apply_updates(params, updates)
    return state, params


def in_torch(rule, is_half, seed=99):
    model = torch.nn.Linear(33, 32, dtype=torch.bfloat16 if is_half else torch.float32)
    model.load_state_dict({name: torch.from_numpy(x) for name, x in numbers(seed).items()})
    return model, trackopt.torch.Optimizer(model.named_parameters(), rule)


def torch_steps(model, optimizer, times):
    """The weights to train and to evaluate, after these steps."""
    optimizer.train()
    for t in times:
        for name, param in model.named_parameters():
            param.grad = torch.from_numpy(numbers(t)[name]).to(param.dtype)
        optimizer.step()
    points = []
    for switch in (optimizer.eval, optimizer.train):
        switch()
        points.insert(0, joined({name: x.float() for name, x in model.state_dict().items()}))
    return np.array(points)


def save_with_orbax(folder, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder).resolve(), tree)


def write(rule, is_half):
    """Save one case in every way, into the working directory."""
    ends = {}
    for library, make in (("numpy", in_numpy), ("jax", in_jax)):
        params, gradients = make(99, is_half), lambda t, make=make: make(t, is_half)
        state, params = functional_steps(rule, rule.init(params), params, BEFORE, gradients)
        if library == "numpy":
            np.savez("state.npz", **state)
            np.savez("params.npz", **params)
        else:
            save_with_orbax("functional", {"state": state, "params": params})
        state, params = functional_steps(rule, state, params, AFTER, gradients)
        ends[library] = [joined(params), joined(rule.eval_params(state, params))]

    params = in_jax(99, is_half)
    state, params = optax_steps(rule, chained(rule).init(params), params, BEFORE, is_half)
    save_with_orbax("optax", {"state": state, "params": params})
    Path("optax.pickle").write_bytes(pickle.dumps((state, params)))
    state, params = optax_steps(rule, state, params, AFTER, is_half)
    ends["optax"] = [joined(params), joined(trackopt.optax.eval_params(rule, state, params))]

    model, optimizer = in_torch(rule, is_half)
    torch_steps(model, optimizer, BEFORE)
    for mode in ("eval", "train"):
        getattr(optimizer, mode)()
        torch.save([model.state_dict(), optimizer.state_dict()], f"{mode}.pt")
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id="dcp")
    Path("torch.pickle").write_bytes(pickle.dumps((model, optimizer)))
    ends["torch"] = torch_steps(model, optimizer, AFTER)
    np.savez("ends.npz", **{front: np.float32(points) for front, points in ends.items()})


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.releases import CASES as IMPORTED_CASES  # so that pickles name this module, and not __main__

    with tempfile.TemporaryDirectory() as root:
        for name, (make_rule, is_half) in IMPORTED_CASES[sys.argv[1]].items():
            Path(root, name).mkdir()
            with contextlib.chdir(Path(root, name)):
                write(make_rule(), is_half)
        for note in Path(root).rglob("commit_success.txt"):
            note.write_text("")  # orbax names the temporary folder there
        shutil.make_archive(str(DATA / f"release-{sys.argv[1]}"), "zip", root)

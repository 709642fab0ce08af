"""What each release saved, in each way, goes on to where that release itself ended."""

import pickle
import shutil

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import trackopt as to
from tests import releases
from tests.releases import AFTER, CASES, chained, in_jax, in_numpy, joined

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Sharding info not provided")
# The functional state of these has gained keys, so orbax cannot restore it into today's template.
WITH_NEW_KEYS = ("Averaged", "Averaged-compact", "ScheduleFree")


class Saved:
    def __init__(self, release, name, root):
        make_rule, self.is_half = CASES[release][name]
        self.release, self.rule, self.folder = release, make_rule(), root / release / name
        self.fits_a_template = release != "0.1" and name not in WITH_NEW_KEYS

    def assert_ends_at(self, front, found):
        expected = np.load(self.folder / "ends.npz")[front]
        moved = np.linalg.norm(expected - joined(releases.numbers(99)))
        # In half precision a last bit can round a weight the other way, here and there.
        assert np.linalg.norm(found - expected) <= (2e-3 if self.is_half else 1e-5) * moved

    def restored(self, name, template=None):
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(self.folder / name, template)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    for release in CASES:
        shutil.unpack_archive(releases.DATA / f"release-{release}.zip", folder / release)
    return folder


@pytest.fixture(params=[(release, name) for release, cases in CASES.items() for name in cases], ids="-".join)
def saved(request, root):
    return Saved(*request.param, root)


@pytest.mark.parametrize("path", ["step", "step_inplace"])
def test_numpy(saved, path):
    rule, (state, params) = saved.rule, (dict(np.load(saved.folder / f"{name}.npz")) for name in ("state", "params"))
    for t in AFTER:
        state, params = getattr(rule, path)(state, params, in_numpy(t, saved.is_half))
    assert state["format"] == 3 and state.keys() == rule.init(params).keys()
    saved.assert_ends_at("numpy", [joined(params), joined(rule.eval_params(state, params))])


def stacked_gradients(is_half):
    return jax.tree.map(lambda *leaves: jax.numpy.stack(leaves), *[in_jax(t, is_half) for t in AFTER])


@pytest.mark.parametrize("with_params", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_orbax_into_a_loop_of_jax(saved, with_params):
    rule, params = saved.rule, in_jax(0, saved.is_half)
    if saved.fits_a_template:
        restored = saved.restored("functional", {"state": rule.init(params), "params": params})
        run = restored["state"], restored["params"]
    else:
        restored = saved.restored("functional")
        run = rule.adopt(restored["state"], restored["params"] if with_params else None), restored["params"]
    (state, params), _ = jax.lax.scan(lambda run, g: (rule.step(*run, g), None), run, stacked_gradients(saved.is_half))
    assert state["format"] == 3
    saved.assert_ends_at("jax", [joined(params), joined(rule.eval_params(state, params))])


def test_optax_as_it_is(saved):
    state, params = releases.optax_steps(
        saved.rule, *pickle.loads((saved.folder / "optax.pickle").read_bytes()), AFTER, saved.is_half
    )
    assert jax.tree.structure(state) == jax.tree.structure(chained(saved.rule).init(params))
    saved.assert_ends_at("optax", [joined(params), joined(to.optax.eval_params(saved.rule, state, params))])


@pytest.mark.parametrize("saver", [pytest.param("pickle", marks=pytest.mark.slow), "orbax"])
def test_optax_into_a_loop_of_jax(saved, saver):
    rule, optimizer, params = saved.rule, chained(saved.rule), in_jax(0, saved.is_half)
    if saver == "pickle":
        state, params = pickle.loads((saved.folder / "optax.pickle").read_bytes())
        state = to.optax.adopt(rule, state, params)
    elif saved.fits_a_template:
        restored = saved.restored("optax", {"state": optimizer.init(params), "params": params})
        state, params = restored["state"], restored["params"]
    else:
        restored = saved.restored("optax")
        params = restored["params"]
        state = to.optax.adopt(rule, restored["state"], params, like=optimizer.init(params))

    def step(run, gradients):
        updates, state = optimizer.update(gradients, *run)
        return (state, optax.apply_updates(run[1], updates)), None

    (state, params), _ = jax.lax.scan(step, (state, params), stacked_gradients(saved.is_half))
    saved.assert_ends_at("optax", [joined(params), joined(to.optax.eval_params(rule, state, params))])


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_torch(saved, mode):
    model, optimizer = releases.in_torch(saved.rule, saved.is_half, seed=0)
    weights, checkpoint = torch.load(saved.folder / f"{mode}.pt", weights_only=True)
    optimizer.load_state_dict(checkpoint)
    model.load_state_dict(weights)
    saved.assert_ends_at("torch", releases.torch_steps(model, optimizer, AFTER))
    assert {group["trackopt_format"] for group in optimizer.state_dict()["param_groups"]} == {3}


def test_a_pickle_of_torchs(saved):
    model, optimizer = pickle.loads((saved.folder / "torch.pickle").read_bytes())
    saved.assert_ends_at("torch", releases.torch_steps(model, optimizer, AFTER))


def test_a_distributed_checkpoint(saved, tmp_path):
    model, optimizer = releases.in_torch(saved.rule, saved.is_half, seed=0)
    if saved.release == "0.1":  # the changelog's step, for the slots that have been renamed since
        dcp_to_torch_save(saved.folder / "dcp", tmp_path / "whole.pt")
        loaded = torch.load(tmp_path / "whole.pt")
    else:
        loaded = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(loaded, checkpoint_id=saved.folder / "dcp")
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    saved.assert_ends_at("torch", releases.torch_steps(model, optimizer, AFTER))


def test_one_source_file_knows_the_first_format():
    root = releases.DATA.parents[1]
    sources = [path for folder in ("trackopt", "backends") for path in (root / folder).rglob("*.py")]
    assert [path.name for path in sources if "format 1" in path.read_text().lower()] == ["migrations.py"]

"""`minimize` goes on from an earlier result, on the same or on new data."""

import pickle

import numpy as np
import pytest

import trackopt as to
from tests.linear.test_linear import D, N, X, Y, joined, model


@pytest.mark.parametrize("has_own_grad", [False, True])
@pytest.mark.parametrize(
    "rule",
    [to.Bayes(smoothness=3, variance=1), to.Averaged(to.Adam(0.01)), to.STORM(), to.Guarded(to.RAT(0.01))],
    ids=lambda rule: rule._name(),
)
def test_two_runs_are_one(rule, has_own_grad):
    problem, zeros = model(), {"coef": np.zeros(D), "intercept": np.zeros(())}

    def run(**options):
        return to.minimize(problem.grad if has_own_grad else problem, n_samples=N, optimizer=rule, **options)

    seed = np.random.default_rng(0)
    first = run(x0=zeros, epochs=2, seed=seed)
    saved = pickle.dumps(first)
    assert (joined(run(resume=first, epochs=3, seed=seed).x) == joined(run(x0=zeros, epochs=5).x)).all()
    assert pickle.dumps(first) == saved


@pytest.mark.parametrize(
    ("rule", "l1"),
    [(to.Bayes(smoothness=3, variance=1), 0), (to.SGD(lambda count: 1 / (9 + count)), 0.01)],
    ids=["Bayes", "SGD with L1"],
)
def test_a_stream_of_single_samples_takes_the_rules_own_steps(rule, l1):
    result, x = None, {"coef": np.zeros((3, D)), "intercept": np.zeros(3)}
    state = rule.init(x)
    for row in range(20):
        chunk = to.LinearModel(X[[row]], Y["softmax"][[row]], "softmax", l1=l1, n_classes=3)
        result = to.minimize(chunk, optimizer=rule, epochs=1, resume=result)
        state, x = rule.step(state, x, chunk.grad(x))
        x["coef"] = np.sign(x["coef"]) * np.maximum(abs(x["coef"]) - l1 / (9 + row), 0)
    assert result.backend == "llvm" and result.state.keys() == state.keys() and result.state["step"] == 20
    np.testing.assert_allclose(joined(result.x), joined(rule.eval_params(state, x)), atol=1e-12)


def test_refusals():
    earlier = to.minimize(model(), optimizer=to.Adam(), epochs=1)
    for problem, options, message in [
        (model(), {"optimizer": to.SVRG(0.1)}, "its full gradient belongs"),
        (model(), {"optimizer": to.SAG(0.1)}, "its table of gradients belongs"),
        (model(), {}, "needs an optimizer"),
        (model(), {"optimizer": to.Adam(), "resume": to.minimize(model())}, "needs an optimizer"),
        (model(), {"optimizer": to.Adam(), "x0": earlier.x}, "not both"),
        (model(), {"optimizer": to.Lion()}, "slots"),
        (model("softmax"), {"optimizer": to.Adam()}, "resume.params must be"),
        (model(intercept=False), {"optimizer": to.Adam()}, "intercept"),
    ]:
        with pytest.raises(ValueError, match=message):
            to.minimize(problem, **{"resume": earlier, **options})

"""Races the rules against tuned AdamW, on two small transformers and on Fashion-MNIST.

Every run is logged, so a second call goes on where the first stopped, and takes the times anew.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import torch

import trackopt as t
from benchmarks.papers import _common, _networks
from benchmarks.papers._ideas import TrackingSOAP, Transported
from trackopt._protocol.rule import LearningRate
from trackopt.testing import Entry, Race, race
from trackopt.testing._speed.turns import Stopwatch, take_turns

BASELINE, POINTS = "AdamW", 24
WARM_UP_STEPS, TIMED_STEPS, TIMED_ROUNDS = 2, 60, 3
HELD_OUT = {"gpt": 256, "transformer": 256, "fashion-mnist": 4096}
B1 = [0.9, 0.5, 0.7, 0.8, 0.95, 0.3]
ALSO_TUNED = {
    BASELINE: {"b1": B1, "weight_decay": [0.1, 0.0, 0.03, 0.3, 1.0], "cooldown": [1.0, 0.5, 0.25]},
    **{name: {"b1": B1[:4]} for name in ("AdaTrack", "NAT")},
    # Their defaults are for long runs.
    "MARS": {"betas": [(0.95, 0.99), (0.85, 0.99), (0.7, 0.99)]},
    "Lion": {"betas": [(0.9, 0.99), (0.8, 0.95), (0.6, 0.85)]},
    "Adan": {"betas": [(0.98, 0.92, 0.99), (0.9, 0.8, 0.99), (0.7, 0.6, 0.99)]},
}
WINNERS, MOMENTA = ("Averaged(Muon)", "Averaged(SOAP)"), [0.95, 0.85, 0.7]
Make = Callable[..., t.Rule]


def adam_like(kind: Make, lr: LearningRate, decay: float, b1: float) -> t.Rule:
    return kind(lr, (b1, 0.99), weight_decay=decay, decoupled_weight_decay=True)


def muon(lr: LearningRate, decay: float, b1: float, **options: object) -> t.Rule:
    def by(name: str, x: torch.Tensor) -> bool:
        return x.ndim > 1 and "embed" not in name and "head" not in name

    hidden = t.Muon(lr, decay, adjust_lr_fn="match_rms_adamw", **options)
    return t.Routed({True: hidden, False: adam_like(t.AdamW, lr, decay, b1)}, by)


def soap(lr: LearningRate, decay: float, b1: float, momentum: float = 0.95, kind: Make = t.SOAP) -> t.Rule:
    return kind(lr, (momentum, 0.95), weight_decay=decay)


def averaged(make: Make, wrap: Make = lambda rule: rule, **options: object) -> Make:
    return lambda *settings, **tuned: t.Averaged(wrap(make(*settings, **options, **tuned)))


def contenders(steps: int) -> dict[str, tuple[float, bool, Make]]:
    """Each one's first lr, whether that decays, and the rule for a schedule, a weight decay and Adam's b1."""
    return {
        **{kind.__name__: (1e-2, True, partial(adam_like, kind)) for kind in (t.AdamW, t.AdaTrack, t.NAT)},
        "MARS": (1e-2, True, lambda lr, decay, b1, **own: t.MARS(lr, **own, weight_decay=decay)),
        "Lion": (2e-3, True, lambda lr, decay, b1, **own: t.Lion(lr, **own, weight_decay=5 * decay)),
        "Adan": (2e-2, True, lambda lr, decay, b1, **own: t.Adan(lr, **own, weight_decay=decay)),
        "AdEMAMix": (1e-2, True, lambda lr, decay, b1: t.AdEMAMix(lr, (b1, 0.99, 0.999), 5, steps, steps, 1e-8, decay)),
        "Adafactor": (4e-2, True, lambda lr, decay, b1: t.Adafactor(lr, weight_decay=decay)),
        "Muon": (1e-2, True, muon),
        "SOAP": (1e-2, True, soap),
        "AutoBayes": (1e-2, False, lambda lr, decay, b1: t.AutoBayes(lr, precondition=True, beta2=0.99)),
        "ScheduleFree(AdamW)": (1e-2, False, lambda lr, decay, b1: t.ScheduleFree(adam_like(t.AdamW, lr, decay, 0.0))),
        "Averaged(AdamW)": (1e-2, False, averaged(partial(adam_like, t.AdamW))),
        "Averaged(Muon)": (1e-2, False, averaged(muon)),
        "Averaged(SOAP)": (1e-2, False, averaged(soap)),
        "Averaged(Muon), bfloat16": (1e-2, False, averaged(muon, ns_dtype="bfloat16")),
        # Muon's Nesterov term is the tracking term, so there the trial is to take it out.
        "Averaged(Muon), no tracking": (1e-2, False, averaged(muon, nesterov=False)),
        "Averaged(Muon), transport": (1e-2, False, averaged(muon, Transported)),
        "Averaged(SOAP), tracking": (1e-2, False, averaged(soap, kind=TrackingSOAP)),
        "Averaged(SOAP), transport": (1e-2, False, averaged(soap, Transported)),
    }


def maker(name: str, steps: int, baseline: dict[str, float]) -> Make:
    """All get the same warm-up and clipping, and what they do not tune themselves from AdamW."""
    first_lr, decays, rule = contenders(steps)[name]

    def make(lr: float = first_lr, **tuned: object) -> t.Rule:
        own = baseline | tuned

        def schedule(count: int) -> float:
            left = (steps - count) / (own["cooldown"] * 0.95 * steps) if decays else 1
            return lr * min((count + 1) / (0.05 * steps), left, 1)

        memory = {key: own[key] for key in ("momentum", "betas") if key in own}
        return t.Guarded(rule(schedule, own["weight_decay"], own["b1"], **memory), max_norm=1)

    return make


@cache
def task_of(problem: str, data: Path) -> _networks.Task:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # or some runs are several times as slow
    if problem == "gpt":
        return _networks.next_byte(context=64, width=96, batch_size=16, model=_networks.GPT)
    if problem == "transformer":
        return _networks.next_byte(context=64, width=64, batch_size=16)
    return _networks.fashion(data, _networks.Convolutional, batch_size=64)


def stepped(problem: str, args: argparse.Namespace, rule: t.Rule, seed: int) -> Iterator[Callable[[], float]]:
    """After each step, a function that gives the held-out loss."""
    task = task_of(problem, args.data)
    held_out, kept = task.split(HELD_OUT[problem])
    torch.manual_seed(seed)
    model = task.model()
    params = dict(model.named_parameters())
    state = rule.init(params)

    @torch.no_grad()
    def held_out_loss() -> float:
        at_point = partial(torch.func.functional_call, model, rule.eval_params(state, params))
        return torch.stack([task.loss(at_point, rows) for rows in held_out.chunk(16)]).mean().item()

    for rows in kept[torch.randint(len(kept), (args.steps, task.batch_size))]:
        grads = torch.autograd.grad(task.loss(model, rows), list(params.values()))
        rule.step_inplace(state, params, dict(zip(params, grads, strict=True)))
        yield held_out_loss


def entry_of(problem: str, args: argparse.Namespace, baseline: dict[str, float], name: str) -> Entry:
    def train(rule: t.Rule, seed: int) -> dict[int, float]:
        every = max(1, args.steps // POINTS) if seed else args.steps  # tuning needs the end alone
        run = enumerate(stepped(problem, args, rule, seed), 1)
        return {step: loss() for step, loss in run if step % every == 0 or step == args.steps}

    log = (
        args.out / "race" / f"{problem}, {args.steps} steps, {name}, {baseline}.json".replace("'", "").replace(":", "")
    )
    # Tracking and transport both shorten the momentum's lag, so a trial of them must tune that too.
    others = {name: {"momentum": MOMENTA} if name.startswith(WINNERS) else ALSO_TUNED.get(name, {})}
    rules = {name: maker(name, args.steps, baseline)}
    result = race(rules, train, args.seeds, also_tune=others, ratio=2, reach=1, refinements=0, log=log)
    if not result.is_complete:
        raise KeyboardInterrupt
    return result.entries[name]._replace(rule=None)  # its schedule cannot be pickled


def stopwatch_for(problem: str, args: argparse.Namespace, rule: t.Rule, steps: int) -> Stopwatch:
    """Each of its turns starts a new run, warms it up, and times `steps` steps."""
    run: Iterator[object] = iter(())

    def prepare() -> None:
        nonlocal run
        run = stepped(problem, args, rule, seed=1)
        list(islice(run, WARM_UP_STEPS))

    return Stopwatch(lambda: list(islice(run, steps)), prepare)


def timed(problem: str, args: argparse.Namespace, entries: dict[str, Entry], baseline: dict[str, float]) -> Race:
    """The race with the seconds of quiet runs, which take turns and evaluate nothing."""
    steps = min(TIMED_STEPS, args.steps - WARM_UP_STEPS)
    stopwatches = {
        name: stopwatch_for(problem, args, maker(name, args.steps, baseline)(**entry.settings), steps)
        for name, entry in entries.items()
    }
    for _ in range(TIMED_ROUNDS):
        take_turns(stopwatches.values())
    retimed = {}
    for name, entry in entries.items():
        seconds = stopwatches[name].median().seconds / steps * args.steps
        retimed[name] = entry._replace(runs=[run._replace(seconds=seconds) for run in entry.runs])
    return Race(retimed)


def main(argv: Sequence[str] | None = None) -> None:
    parser = _common.parser(__doc__, seeds=3)
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--data", type=Path, help="the folder of Fashion-MNIST, which is left out without it")
    parser.add_argument("--problems", nargs="+", choices=list(HELD_OUT), help="by default all")
    parser.add_argument("--rules", nargs="*", choices=list(contenders(1)), metavar="NAME", help="beside AdamW")
    parser.add_argument("--workers", type=int, default=2, help="processes, of one thread each")
    args = parser.parse_args(argv)
    if args.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must be more than the {WARM_UP_STEPS} that warm up the timing")
    problems = args.problems or [problem for problem in HELD_OUT if args.data or problem != "fashion-mnist"]
    if "fashion-mnist" in problems and not args.data:
        parser.error("fashion-mnist needs --data")
    names = [name for name in (contenders(1) if args.rules is None else args.rules) if name != BASELINE]
    with ProcessPoolExecutor(args.workers, get_context("spawn")) as pool:
        firsts = {problem: pool.submit(entry_of, problem, args, {}, BASELINE) for problem in problems}
        shared, futures = {}, {}
        for problem in reversed(problems):  # the quicker ones first
            shared[problem] = {key: value for key, value in firsts[problem].result().settings.items() if key != "lr"}
            others = {name: pool.submit(entry_of, problem, args, shared[problem], name) for name in names}
            futures[problem] = {BASELINE: firsts[problem], **others}
        entries = {problem: {name: own.result() for name, own in futures[problem].items()} for problem in problems}
        results = {own: pool.submit(timed, own, args, entries[own], shared[own]).result() for own in problems}
    for problem, result in results.items():
        print(f"\n{problem}\n\n{result}")
        runs = {name: [run._asdict() for run in (*entry.runs, *entry.tuning)] for name, entry in result.entries.items()}
        _common.finish(args.out, f"race-{problem}", runs, result.plot())


if __name__ == "__main__":
    main()

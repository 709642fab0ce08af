"""What a run does besides its steps, each in turns with the plainest way to do the same work."""

import io
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

import trackopt
import trackopt.torch
from benchmarks.interfaces import Row, Shapes, Step, in_torch, tensors, time_rows

Kind = Callable[..., torch.optim.Optimizer]
FUSED = partial(torch.optim.AdamW, fused=True)


def arrays(shapes: Shapes, seed: int = 0) -> list[np.ndarray]:
    return [x.numpy() for x in tensors(shapes, seed)]


def stepped(kind: Kind, shapes: Shapes) -> torch.optim.Optimizer:
    step = in_torch(kind, shapes)
    step()
    return step.__self__


def start(kind: Kind, shapes: Shapes) -> Step:
    params = stepped(kind, shapes).param_groups[0]["params"]
    return lambda: kind(params).step()


def functional_start(shapes: Shapes) -> Step:
    rule, params, grads = trackopt.AdamW(), arrays(shapes), arrays(shapes, 1)
    return lambda: rule.step_inplace(rule.init(params), params, grads)


def save(kind: Kind, shapes: Shapes) -> Step:
    optimizer = stepped(kind, shapes)
    return lambda: torch.save(optimizer.state_dict(), io.BytesIO())


def load(kind: Kind, shapes: Shapes) -> Step:
    optimizer, file = stepped(kind, shapes), io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return lambda: optimizer.load_state_dict(torch.load(io.BytesIO(file.getbuffer())))


def switch(rule: trackopt.Rule, shapes: Shapes) -> Step:
    optimizer = stepped(partial(trackopt.torch.Optimizer, rule=rule), shapes)
    return lambda: optimizer.eval().train()


def swap_by_hand(shapes: Shapes) -> Step:
    """Keep the weights, put the averages in their place, and put the weights back."""
    params, averages = tensors(shapes, 0), tensors(shapes, 1)

    def swap() -> None:
        kept = [x.clone() for x in params]
        torch._foreach_copy_(params, averages)
        torch._foreach_copy_(params, kept)

    return swap


def refresh(shapes: Shapes) -> Step:
    rule, params, grads = trackopt.SVRG(lr=0.1), arrays(shapes), arrays(shapes, 1)
    return partial(rule.refresh, rule.init(params, grads), params, grads)


def torch_refresh(shapes: Shapes) -> Step:
    params, grads = list(map(torch.nn.Parameter, tensors(shapes, 0))), tensors(shapes, 1)

    def closure() -> None:
        for param, gradient in zip(params, grads, strict=True):
            param.grad = gradient

    return partial(trackopt.torch.SVRG(params, lr=0.1).refresh, closure)


def convert(shapes: Shapes) -> Step:
    return partial(trackopt.convert, trackopt.AdamW().init(arrays(shapes)), torch.zeros(1))


def two_copies(copy: Callable[[np.ndarray], object], shapes: Shapes) -> Step:
    sources = arrays(shapes) + arrays(shapes, 1)
    return lambda: list(map(copy, sources))


def in_backward(by_hooks: bool, shapes: Shapes) -> Step:
    """The peer is the recipe of torch's tutorial: an optimizer and a hook for each parameter."""
    params = list(map(torch.nn.Parameter, tensors(shapes, 0)))

    def backward() -> None:
        torch.stack([(x * x).sum() for x in params]).sum().backward()

    if by_hooks:
        optimizers = {x: FUSED([x]) for x in params}
        for x in params:
            x.register_post_accumulate_grad_hook(lambda x: optimizers[x].step() or optimizers[x].zero_grad())
        return backward
    optimizer = trackopt.torch.AdamW(params)

    def step() -> None:
        with optimizer.step_in_backward():
            backward()

    return step


def rows() -> Iterator[Row]:
    compact = partial(trackopt.torch.AdamW, compact=True)
    copies = "two copies", partial(two_copies, np.copy)
    for shapes in ("ResNet-34", "300 odd tensors"):
        row = lambda name, ours, *peer, shapes=shapes: Row(name, shapes, ours, *peer, target=2)  # noqa: E731
        yield row("`init` and a step", functional_start, "fused AdamW", partial(start, FUSED))
        for name, work in {"a new optimizer and a step": start, "saving": save, "loading": load}.items():
            yield row(name, partial(work, trackopt.torch.AdamW), "fused AdamW", partial(work, FUSED))
            yield row(f"{name}, compact", partial(work, compact), "fused AdamW", partial(work, FUSED))
        for rule in (trackopt.Averaged(trackopt.AdamW()), trackopt.ScheduleFree(trackopt.AdamW(betas=(0, 0.999)))):
            name = f"`eval()` and `train()`, {type(rule).__name__}"
            yield row(name, partial(switch, rule), "a swap by hand", swap_by_hand)
        yield row("`refresh`, NumPy", refresh, *copies)
        yield row("`refresh`, torch", torch_refresh, *copies)
        yield row("`convert`", convert, "two copies", partial(two_copies, torch.tensor))
        yield row("`step_in_backward`", partial(in_backward, False), "torch's hooks", partial(in_backward, True))


def main(argv: Sequence[str] | None = None) -> None:
    time_rows("features", __doc__, rows(), argv)


if __name__ == "__main__":
    main()

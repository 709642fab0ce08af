"""Every rule on a device without float64. `test_devices.py` runs this file in a process of its own."""

import copy
import io
import pickle

import accelerate
import lightning
import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy

import trackopt as to
import trackopt.torch as front
from tests.support.features import assert_as_in_the_table
from tests.support.stand_in import DEVICE, operators
from trackopt.testing import Library, assert_backends_agree
from trackopt.testing._catalogue import catalogue

CASES = catalogue()
IN_TRAINERS = [name for name, (rule, start) in CASES.items() if not (start or rule.refreshes or "SAG" in name)]


@pytest.mark.parametrize("name", CASES)
def test_every_path_equals_the_reference(name):
    library = Library("stand-in", torch.__version__, "stand-in", torch.zeros(1, device=DEVICE))
    dtypes = ("float32", "bfloat16", "float16") if name in ("AdaTrack", "Compact") else "float32"
    assert CASES[name][0].backend(torch.ones(1, 1, device=DEVICE)) == "foreach"
    assert_backends_agree(*CASES[name], steps=3, dtypes=dtypes, libraries=[library])


def test_the_manuals_table_of_libraries():
    assert_as_in_the_table("torch, other devices", torch.zeros(1, device=DEVICE))


class Model(lightning.LightningModule):
    """Its parameters are matrices, so that every rule can step them."""

    def __init__(self, rule, device):
        super().__init__()
        generator, self.rule = torch.Generator().manual_seed(0), rule
        weights = [torch.randn(shape, generator=generator).to(device) for shape in [(40, 30), (30, 2)]]
        self.first, self.second = map(torch.nn.Parameter, weights)

    def forward(self, x):
        return ((x @ self.first).tanh() @ self.second).square().mean()

    def training_step(self, batch, index):
        return self(batch.to(self.first.device))

    def configure_optimizers(self):
        return front.Optimizer(self, self.rule)


BATCHES = list(torch.randn(4, 8, 40, generator=torch.Generator().manual_seed(1)))


def stepped(model, optimizer, batches=BATCHES):
    for batch in batches:

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := model.training_step(batch, 0)).backward()
            return loss

        optimizer.step(closure)
    return model


def assert_as_on_the_cpu(model, rule):
    start, expected = Model(rule, "cpu"), Model(rule, "cpu")
    stepped(expected, expected.configure_optimizers())
    for found, own, first in zip(model.parameters(), expected.parameters(), start.parameters(), strict=True):
        assert (found.detach().cpu() - own).abs().mean() < 1e-3 * (own - first).abs().mean()


@pytest.mark.parametrize("name", IN_TRAINERS)
def test_under_accelerate_with_a_checkpoint(name):
    rule, accelerator = CASES[name][0], accelerate.Accelerator()
    accelerator.state.device = DEVICE
    model, file = Model(rule, DEVICE), io.BytesIO()
    optimizer = accelerator.prepare(model.configure_optimizers())
    stepped(model, optimizer, BATCHES[:2])
    torch.save(optimizer.state_dict(), file)
    optimizer = model.configure_optimizers()
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_as_on_the_cpu(stepped(model, accelerator.prepare(optimizer), BATCHES[2:]), rule)


class StandIn(CPUAccelerator):
    def setup_device(self, device):
        pass


class OnStandIn(SingleDeviceStrategy):
    def teardown(self):
        """A parameter cannot change between this device's type of tensor and the CPU's."""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", IN_TRAINERS)
def test_under_lightning(name):
    model, strategy = Model(CASES[name][0], DEVICE), OnStandIn(DEVICE, StandIn())
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(strategy=strategy, max_epochs=1, **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(BATCHES, batch_size=None))
    trainer.optimizers[0].train()
    assert_as_on_the_cpu(model, model.rule)


def test_a_checkpoint_and_a_copy_go_on_on_the_cpu():
    rule = to.Guarded(to.Averaged(to.AdamW(0.1)), 0.5)
    model = Model(rule, DEVICE)
    optimizer = model.configure_optimizers()
    stepped(model, optimizer, BATCHES[:2])
    assert copy.deepcopy(optimizer.state[model.first]["step"]) == optimizer.state[model.first]["step"].item() == 2
    on_cpu = Model(rule, "cpu")
    on_cpu.load_state_dict({name: x.cpu() for name, x in model.state_dict().items()})
    resumed = on_cpu.configure_optimizers()
    resumed.load_state_dict(pickle.loads(pickle.dumps(optimizer.state_dict())))
    assert_as_on_the_cpu(stepped(on_cpu, resumed, BATCHES[2:]), rule)


def operators_of_a_step(rule, shapes, dtype=torch.float32):
    params = [torch.nn.Parameter(torch.ones(shape, dtype=dtype).to(DEVICE)) for shape in shapes]
    optimizer = front.Optimizer(params, rule)
    for _ in range(3):
        for param in params:
            param.grad = torch.ones_like(param)
        operators.clear()
        optimizer.step()
    return operators.copy()


def test_the_operators_do_not_grow_with_the_tensors():
    shapes = [(10 + n, 100) for n in range(100)]
    assert operators_of_a_step(to.AdaTrack(), shapes).total() <= 60
    guarded = [operators_of_a_step(to.Guarded(to.AdamW(), 1.0), own, torch.bfloat16) for own in (shapes, shapes[:2])]
    assert guarded[0] == guarded[1] and guarded[0]["download"] == 1


def test_adafactor_waits_once_and_soap_makes_no_array_for_a_number_that_it_does_not_read():
    assert operators_of_a_step(to.Adafactor(), [(5, 7 + n) for n in range(20)])["download"] == 1
    assert operators_of_a_step(to.SOAP(), [(5, 7 + n) for n in range(20)])["fill_"] == 0


def test_another_default_device():
    rule, x = to.Compact(to.Guarded(to.SGD(1.0, momentum=0.5))), torch.zeros(2000).to(DEVICE)
    with torch.device("cpu"):
        assert rule.step_inplace(rule.init(x), x, torch.ones_like(x))[1].tolist() == [-1] * 2000


def test_clipping():
    clipped = to.clip_by_global_norm([torch.tensor([3e30, 4e30]).to(DEVICE)], 1.0)
    assert clipped[0].tolist() == pytest.approx([0.6, 0.8])


def test_views_that_overlap_are_refused_and_a_gradient_may_be_another_parameter():
    rule, memory = to.SGD(1.0), torch.arange(6.0).to(DEVICE)
    overlapping, apart = [memory[:4], memory[2:]], [memory[:3], memory[3:]]
    with pytest.raises(ValueError, match="share memory"):
        rule.step_inplace(rule.init(overlapping), overlapping, overlapping)
    rule.step_inplace(rule.init(apart), apart, apart[::-1])
    assert memory.tolist() == [-3, -3, -3, 3, 3, 3]


def test_repeated_rows_are_added_in_a_fixed_order():
    indices, values = torch.tensor([4, 1, 4, 4, 0, 4, 1, 4]), torch.arange(16.0).reshape(8, 2)
    rule, x = to.SGD(1.0), torch.zeros(6, 2).to(DEVICE)
    rule.step_inplace(rule.init(x), x, to.Rows(indices.to(DEVICE), values.to(DEVICE)))
    assert x.tolist() == (-torch.zeros(6, 2).index_add(0, indices, values)).tolist()


def test_a_whole_pass_that_gives_an_array_on_another_device_is_refused():
    class Strays(to.Muon):
        def orthogonalise(self, xp, k, x, g, s):
            s.u = s.u.cpu()
            return x

    rule, x = Strays(), torch.ones(2, 2).to(DEVICE)
    with pytest.raises(ValueError, match="Strays gave u on cpu, but its parameter is on standin:0"):
        rule.step_inplace(rule.init(x), x, torch.ones_like(x))

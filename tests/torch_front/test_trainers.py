"""The real Hugging Face Trainer and the real Lightning."""

from functools import partial

import accelerate
import lightning
import peft
import pytest
import safetensors.torch
import torch
import transformers

import trackopt as to
import trackopt.torch as front
from tests.engine.test_kernels import in_a_new_process
from tests.support.backend import assert_same_change, bits
from tests.torch_front.common import flat, loss_of, small_model, started, train
from trackopt.torch import huggingface
from trackopt.torch import lightning as lightning_callbacks

pytestmark = pytest.mark.filterwarnings("ignore")
TOKENS = [
    {"input_ids": row, "labels": row} for row in torch.randint(32, (24, 8), generator=torch.Generator().manual_seed(0))
]


def hugging_face(folder, kind, dtype=torch.float32, resume=None, callbacks=(), adapt=lambda model: model, **arguments):
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    settings = {"max_steps": 8, "save_steps": 4, "eval_strategy": "steps", "eval_steps": 3, **arguments}
    trainer = transformers.Trainer(
        adapt(transformers.GPT2LMHeadModel(config).to(dtype)),
        transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            weight_decay=0.1,
            use_cpu=True,
            disable_tqdm=True,
            **settings,
        ),
        train_dataset=TOKENS,
        eval_dataset=TOKENS[:4],
        optimizer_cls_and_kwargs=(kind, {"lr": 0.01}),
        callbacks=list(callbacks),
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (front.AdaTrack, torch.float32),
        (front.AdaTrack, torch.bfloat16),
        (front.MARS, torch.float32),
        (front.AutoBayes, torch.float32),
    ],
)
def test_trainer_resumes_bit_for_bit(tmp_path, kind, dtype):
    whole = hugging_face(tmp_path / "whole", kind, dtype)
    resumed = hugging_face(tmp_path / "resumed", kind, dtype, resume=str(tmp_path / "whole" / "checkpoint-4"))
    assert torch.equal(flat(resumed.model), flat(whole.model))
    assert bits(resumed.optimizer.state_dict()["state"]) == bits(whole.optimizer.state_dict()["state"])
    assert whole.optimizer.state_dict()["state"][0]["step"] == 8


@pytest.mark.parametrize("kind", [front.IGT, front.AutoBayes])
@pytest.mark.parametrize("given", [False, True])
def test_trainer_saves_and_ends_on_the_eval_point(tmp_path, kind, given):
    points = {}

    class Recorder(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, optimizer, **kwargs):
            rule, functional, params = optimizer.optimizer.to_functional()
            points[state.global_step + 1] = rule.eval_params(functional, params)[0]

    trainer = hugging_face(tmp_path, kind, callbacks=[Recorder(), *[huggingface.EvalPointCallback()] * given])
    saved = safetensors.torch.load_file(tmp_path / "checkpoint-4" / "model.safetensors")
    assert torch.equal(saved["transformer.wte.weight"], points[4])
    assert torch.equal(trainer.model.transformer.wte.weight, points[8])
    assert torch.equal(flat(hugging_face(tmp_path, kind, save_strategy="no").model), flat(trainer.model))


class Module(lightning.LightningModule):
    def __init__(self, rule):
        super().__init__()
        self.rule, self.net, self.points, self.validated = rule, small_model(torch.float32), {}, {}

    def training_step(self, batch, index):
        self.net.state_dict()  # as code for a moving average does; it must not switch the weights now
        return loss_of(self.net, int(batch))

    def on_train_batch_end(self, *args):
        optimizer = self.trainer.optimizers[0]
        if optimizer.param_groups[0].get("training"):
            self.points[self.global_step] = self.rule.eval_params(*optimizer.to_functional()[1:])[0]
            assert torch.equal(self.net[0].state_dict()["weight"], self.points[self.global_step])

    def validation_step(self, batch, index):
        self.validated[self.global_step] = self.net[0].weight.clone()

    def configure_optimizers(self):
        optimizer = front.Optimizer(self.parameters(), self.rule, module=self)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


def fit(folder, rule, epochs, resume=None, saving=None, given=False, **arguments):
    module, batches = Module(rule), torch.utils.data.DataLoader(range(6))
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **(saving or {}))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        callbacks=[*[lightning_callbacks.EvalPointCallback()] * given, saver],
        **quiet,
        **arguments,
    )
    trainer.fit(module, batches, batches, ckpt_path=resume)
    return module


@pytest.mark.parametrize(
    ("rule", "arguments"),
    [
        (to.AdaTrack(0.01), {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}),
        (to.AdaTrack(0.01), {"precision": "bf16-true"}),
        (to.IGT(0.01), {"precision": "bf16-mixed"}),
        (to.AutoBayes(0.01), {}),
        (to.STORM(), {}),
    ],
)
def test_lightning_resumes_bit_for_bit(tmp_path, rule, arguments):
    whole = fit(tmp_path / "whole", rule, 3, **arguments)
    fit(tmp_path / "stopped", rule, 1, **arguments)
    (checkpoint,) = (tmp_path / "stopped").iterdir()
    assert torch.equal(flat(fit(tmp_path / "resumed", rule, 3, checkpoint, **arguments)), flat(whole))
    assert not torch.equal(flat(whole), flat(small_model(flat(whole).dtype)))


@pytest.mark.parametrize("weights_only", [False, True])
def test_lightning_validates_saves_and_ends_on_the_eval_point(tmp_path, weights_only):
    rule = to.AutoBayes(0.01)
    expected = fit(tmp_path / "plain", rule, 2, limit_val_batches=0, saving={"every_n_epochs": 0}).points
    module = fit(
        tmp_path,
        rule,
        2,
        given=weights_only,
        val_check_interval=3,
        saving={"every_n_train_steps": 4, "save_weights_only": weights_only},
    )
    assert torch.equal(module.validated[9], expected[9])
    assert torch.equal(torch.load(tmp_path / "step=4.ckpt")["state_dict"]["net.0.weight"], expected[4])
    assert torch.equal(module.net[0].weight, expected[12])


def test_lightnings_accumulation_is_refused_for_two_gradients(tmp_path):
    with pytest.raises(RuntimeError, match="accumulated outside the closure"):
        fit(tmp_path, to.STORM(), 1, accumulate_grad_batches=2)


def test_lightning_saves_at_the_end_of_a_linear_one_cycle(tmp_path):
    class Cycling(Module):
        def configure_optimizers(self):
            optimizer = front.AdamW(self.parameters())
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6, anneal_strategy="linear")
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    for resume in (None, tmp_path / "checkpoints" / "epoch=0-step=6.ckpt"):
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, default_root_dir=tmp_path)
        trainer.fit(Cycling(None), torch.utils.data.DataLoader(range(6)), ckpt_path=resume)
        assert trainer.optimizers[0].param_groups[0]["lr"] < 0 and trainer.global_step == 6


def test_lora_trains_resumes_and_matches_torch(tmp_path):
    def run(folder, kind, **arguments):
        adapt = partial(
            peft.get_peft_model, peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True)
        )
        return flat(hugging_face(tmp_path / folder, kind, adapt=adapt, **arguments).model)

    ours, start = run("ours", front.AdamW), run("start", front.SGD, warmup_steps=10**9)
    assert torch.equal(run("resumed", front.AdamW, resume=str(tmp_path / "ours" / "checkpoint-4")), ours)
    assert_same_change(run("theirs", torch.optim.AdamW), ours, start.numpy(), 1e-3)
    assert_same_change(
        run("left", torch.optim.AdamW, resume=str(tmp_path / "ours" / "checkpoint-4")), ours, start.numpy(), 1e-3
    )


def test_accelerate_forwards_refresh_and_resumes(tmp_path):
    def run(times, resume=False):
        accelerator, model = accelerate.Accelerator(cpu=True), small_model()
        model, optimizer = accelerator.prepare(model, front.SVRG(model.parameters(), 0.1))
        if resume:
            accelerator.load_state(tmp_path)
        train(model, optimizer, times)
        accelerator.save_state(tmp_path)
        return flat(model)

    run(range(2))
    assert torch.equal(run([2, 3], resume=True), flat(started(to.SVRG(0.1), steps=4)[0]))


def test_accelerate_prepares_an_optimizer_on_the_meta_device():
    with torch.device("meta"):
        model = small_model()
    optimizer = accelerate.Accelerator(cpu=True).prepare(front.AdamW(model.parameters()))
    for param, value in zip(model.parameters(), small_model().parameters(), strict=True):
        torch.utils.swap_tensors(param, value)
    assert torch.equal(flat(train(model, optimizer, range(3))), flat(started(to.AdamW())[0]))


def test_lightnings_lr_finder_takes_a_rule_with_a_query_point(tmp_path):
    class Searched(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = small_model(torch.float32)

        def training_step(self, batch):
            return loss_of(self.net, int(batch))

        def configure_optimizers(self):
            return front.IGT(self.parameters(), 0.01)

    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", logger=False, default_root_dir=tmp_path)
    module, batches = Searched(), torch.utils.data.DataLoader(range(20))
    found = lightning.pytorch.tuner.Tuner(trainer).lr_find(module, batches, num_training=20, update_attr=False)
    trainer.fit(module, batches)
    assert len(found.results["lr"]) > 10 and not trainer.optimizers[0].param_groups[0]["training"]


def test_pytorch_lightning_without_the_package_lightning(tmp_path):
    code = f"""
sys.modules["lightning"] = None
import pytorch_lightning, torch, trackopt.torch
class Model(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
    def training_step(self, batch):
        return self.weight * 1
    def configure_optimizers(self):
        return trackopt.torch.Averaged(self, trackopt.SGD(1.0), power=0)
quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False, default_root_dir={str(tmp_path)!r})
model = Model()
pytorch_lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(model, torch.utils.data.DataLoader(range(3)))
print(model.weight.item())
"""
    assert in_a_new_process(code)[-1] == "-2.0"

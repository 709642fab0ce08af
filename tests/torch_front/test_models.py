"""Muon and SOAP, given a model."""

import copy
import pickle
import re
import sys
from itertools import pairwise

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import trackopt as to
import trackopt.torch as front
from tests.engine.test_kernels import in_a_new_process
from tests.torch_front.common import saved_and_loaded
from trackopt.torch._state.entry_state import axes_for

pytestmark = pytest.mark.filterwarnings("ignore")
SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
DECODER = SMALL | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
EXPERTS = DECODER | {"num_local_experts": 3, "num_experts_per_tok": 2}
WHISPER = {
    f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 1), ("attention_heads", 2))
}
LINEAR, INPUTS_FIRST, CONV1D, CONV2D = to.Axes(1, 0), to.Axes(0, 1), to.Axes((1, 2), 0), to.Axes((1, 2, 3), 0)


def lora():
    settings = peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["q_proj", "embed_tokens"])
    return peft.get_peft_model(hf.LlamaForSequenceClassification(hf.LlamaConfig(**DECODER)), settings)


def torchs_layers():
    """Its head is registered before its body."""
    layers = {"table": nn.Embedding(50, 16), "out": nn.Linear(16, 7), "lstm": nn.LSTM(16, 16)}
    model = nn.ModuleDict({**layers, "body": nn.Transformer(16, 2, 1, 1, 24, batch_first=True)})
    model.places = nn.Parameter(torch.zeros(9, 16))
    return model


def autoencoder():
    middle = nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 6, 3), nn.ConvTranspose2d(6, 8, 3)
    return nn.Sequential(nn.Conv2d(3, 8, 3), *middle, nn.Conv2d(8, 3, 1))


def tied():
    model = nn.ModuleDict(
        {"a": nn.Embedding(16, 16), "b": nn.Linear(16, 16), "c": nn.Linear(16, 16), "d": nn.Linear(16, 2)}
    )
    model.b.weight.data = model.a.weight.data
    return model


def mlp(*widths):
    return nn.Sequential(*[nn.Linear(*pair) for pair in pairwise(widths)])


class OwnClassifier(hf.BertPreTrainedModel):
    """Its backbone is not under the name that its class gives."""

    def __init__(self):
        super().__init__(hf.BertConfig(**SMALL))
        self.top, self.body = nn.Linear(16, 5), hf.BertModel(self.config)


def masked_autoencoder():
    decoder = {f"decoder_{name}": n for name, n in SMALL.items() if name != "vocab_size"}
    return hf.ViTMAEForPreTraining(hf.ViTMAEConfig(**SMALL, **decoder, image_size=8, patch_size=4))


# Each model, and the axes of its hidden matrices by a pattern of their names. All else must go to AdamW.
MODELS = {
    "BERT": (lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL)), {r"encoder.*(query|key|value|dense)\.weight": LINEAR}),
    "BERT alone": (lambda: hf.BertModel(hf.BertConfig(**SMALL)), {r"(query|key|value|dense)\.weight": LINEAR}),
    "GPT-2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=50)),
        {r"c_(attn|proj|fc)\.weight": INPUTS_FIRST},
    ),
    "Llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), {r"_proj\.weight": LINEAR}),
    "T5": (
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(d_model=16, d_ff=24, d_kv=8, num_layers=1, vocab_size=50)),
        {r"\.(q|k|v|o|wi|wo)\.weight": LINEAR},
    ),
    "ViT": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**SMALL, image_size=8, patch_size=4)),
        {r"(_proj|fc\d|query|key|value|dense)\.weight": LINEAR},
    ),
    "ConvNeXt": (
        lambda: hf.ConvNextForImageClassification(hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])),
        {r"pwconv\d\.weight": LINEAR, r"downsampling_layer\.1\.weight": CONV2D},
    ),
    "Whisper": (
        lambda: hf.WhisperForConditionalGeneration(
            hf.WhisperConfig(d_model=16, vocab_size=50, pad_token_id=0, **WHISPER)
        ),
        {r"(_proj|fc\d)\.weight": LINEAR, r"conv2\.weight": CONV1D},
    ),
    "Mixtral": (
        lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**EXPERTS)),
        {r"_proj\.weight": LINEAR, r"experts\.\w+_proj": to.Axes(2, 1)},
    ),
    "GPT-OSS": (
        lambda: hf.GptOssForCausalLM(hf.GptOssConfig(**EXPERTS)),
        {r"_proj\.weight": LINEAR, r"experts\.\w+_proj": to.Axes(1, 2)},
    ),
    "Llama 4": (
        lambda: hf.Llama4ForCausalLM(hf.Llama4TextConfig(**EXPERTS, intermediate_size_mlp=20)),
        {r"_proj\.weight": LINEAR, r"experts\.\w+_proj": to.Axes(1, 2)},
    ),
    "LoRA": (lora, {r"lora_[AB]\.default\.weight": LINEAR}),
    "a head on a backbone": (
        lambda: nn.ModuleDict({"top": nn.Linear(16, 3), "text": hf.LlamaModel(hf.LlamaConfig(**DECODER))}),
        {r"_proj\.weight": LINEAR},
    ),
    "torch's layers": (torchs_layers, {r"weight_[ih]h_l0|in_proj_weight|(out_proj|linear\d)\.weight": LINEAR}),
    "an autoencoder": (autoencoder, {r"2\.weight": CONV2D, r"3\.weight": to.Axes((0, 2, 3), 1)}),
    "an actor before its critic": (
        lambda: nn.ModuleDict({"actor": mlp(8, 32, 6), "critic": mlp(8, 32, 1)}),
        {r"0\.weight": LINEAR},
    ),
    "equal heads": (lambda: nn.Sequential(mlp(8, 32), mlp(32, 16, 5), mlp(32, 16, 5)), {r"0\.weight": LINEAR}),
    "a class of the user's": (OwnClassifier, {r"(query|key|value|dense)\.weight": LINEAR}),
    "a decoder beside the backbone": (masked_autoencoder, {r"(_proj|fc\d|query|key|value|dense)\.weight": LINEAR}),
    "tied by memory": (tied, {r"c\.weight": LINEAR}),
}


def assignment(optimizer):
    """Each trainable parameter's rule and axes."""
    return {
        path[1:]: (group.template.name, axes_for(group.recipe, param, path))
        for group in optimizer._groups.all
        for param, path in group.members.items()
        if param.requires_grad
    }


@pytest.mark.parametrize("name", MODELS)
def test_each_parameters_rule_and_axes(name):
    make, patterns = MODELS[name]
    model = make()
    expected = {path: ("AdamW", None) for path, param in model.named_parameters() if param.requires_grad}
    for pattern, axes in patterns.items():
        matching = [path for path in expected if re.search(f"({pattern})$", path)]
        assert matching
        expected |= dict.fromkeys(matching, ("Muon", axes))
    assert assignment(front.Muon(model)) == expected
    in_soap = assignment(front.SOAP(model))
    assert all(in_soap[path] == ("SOAP", axes) for path, (_, axes) in expected.items() if axes)


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))


def trained(model, optimizer, steps=3):
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.randn(5, 4, generator=torch.Generator().manual_seed(step))).square().mean().backward()
        optimizer.step()
    return [param.detach() for param in model.parameters()]


def by_hand(muon, rest):
    return to.Routed({True: muon, False: rest}, lambda name, x: name in ("0.weight", "2.weight"))


@pytest.mark.parametrize(
    ("make", "rule"),
    [
        (
            lambda model: front.Muon(model, 0.01, 0.3),
            by_hand(
                to.Muon(0.01, 0.3, adjust_lr_fn="match_rms_adamw", ns_dtype="bfloat16"),
                to.AdamW(0.01, weight_decay=0.3),
            ),
        ),
        (
            lambda model: front.Guarded(model, to.Averaged(to.Muon(adjust_lr_fn="original")), 0.01, rest=to.SGD(0.1)),
            to.Guarded(to.Averaged(by_hand(to.Muon(), to.SGD(0.1))), 0.01),
        ),
        (
            lambda model: front.ScheduleFree(model, to.Muon(momentum=0.0)),
            to.ScheduleFree(
                by_hand(
                    to.Muon(momentum=0.0, adjust_lr_fn="match_rms_adamw"), to.AdamW(betas=(0, 0.999), weight_decay=0.1)
                )
            ),
        ),
        (lambda model: front.Optimizer(model, by_hand(to.SGD(0.1), to.Adam())), by_hand(to.SGD(0.1), to.Adam())),
    ],
    ids=["Muon", "in wrappers", "ScheduleFree", "Routed"],
)
def test_it_is_the_rule_that_one_would_route_by_hand(make, rule):
    model, other = perceptron(), perceptron()
    assert all(
        map(torch.equal, trained(model, make(model)), trained(other, front.Optimizer(other.named_parameters(), rule)))
    )


def test_a_routed_muon_is_never_rerouted_and_gets_the_models_axes():
    model = MODELS["GPT-2"][0]()
    found = assignment(front.Routed(model, {2: to.Muon(), 1: to.SGD()}, lambda name, x: x.ndim))
    assert found["transformer.wte.weight"] == ("Muon", LINEAR)
    assert found["transformer.h.0.mlp.c_fc.weight"] == ("Muon", INPUTS_FIRST)


def test_the_users_axes_and_format_come_before_the_models():
    model = MODELS["GPT-2"][0]()
    found = assignment(front.Muon(model, axes=lambda name, x: to.Axes(0, 1, parts=3) if "c_attn" in name else None))
    assert found["transformer.h.0.attn.c_attn.weight"][1].parts == 3
    assert found["transformer.h.0.mlp.c_fc.weight"][1] == INPUTS_FIRST
    assert assignment(front.Muon(model, data_format="channels_first"))["transformer.h.0.mlp.c_fc.weight"][1] == LINEAR


def test_printing_shows_who_got_what():
    lines = str(front.Muon(MODELS["Mixtral"][0]())).splitlines()
    muon, experts, adamw, head = (
        lines.index(line)
        for line in (
            "Group 0: Muon on 8,960 values",
            "    model.layers.*.mlp.experts.down_proj, 2 of (3, 16, 24), Axes(inputs=2, outputs=1)",
            "Group 1: AdamW on 1,776 values",
            "    lm_head.weight (50, 16)",
        )
    )
    assert muon < experts < adamw < head < lines.index("    lr: 0.001")


@pytest.mark.parametrize("how", ["checkpoint", "pickle", "deepcopy"])
def test_it_resumes(how):
    model = perceptron()
    optimizer = front.Muon(model)
    trained(model, optimizer)
    if how == "checkpoint":
        resumed = front.Muon(copy.deepcopy(model))
        resumed.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    else:
        resumed = pickle.loads(pickle.dumps(optimizer)) if how == "pickle" else copy.deepcopy(optimizer)
    assert all(map(torch.equal, trained(resumed.module, resumed), trained(model, optimizer)))


def test_a_layer_that_is_added_later_is_found():
    model = perceptron()
    optimizer = front.Muon(model)
    model[1] = nn.Linear(6, 6)
    optimizer.add_param_group({"params": model[1].parameters()})
    assert [assignment(optimizer)[name][0] for name in ("1.weight", "1.bias")] == ["Muon", "AdamW"]


def test_it_warns_when_all_its_matrices_are_frozen():
    model = perceptron()
    model[:3].requires_grad_(False)
    with pytest.warns(UserWarning, match="is frozen"):
        front.Muon(model)


def test_refusals():
    for make, message in [
        (lambda: front.Muon(nn.Linear(3, 3)), "no hidden matrix"),
        (lambda: front.Muon(nn.Sequential(nn.LazyLinear(3), nn.Linear(3, 3))), "run it once first"),
        (lambda: front.Muon(perceptron().parameters(), rest=to.SGD()), "needs the model"),
        (lambda: front.SOAP(perceptron(), rest=to.SGD()), "rest is for Muon"),
        (lambda: front.Muon([{"params": [torch.ones(2, 2)], "axes": LINEAR}]), "no option of a group"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


PEAK = """
import torch, trackopt.torch as front
def peak(make, params):
    def status(name):
        return next(1024 * int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(name))
    open("/proc/self/clear_refs", "w").write("5")
    start, optimizer = status("VmRSS"), make(params)
    optimizer.step(), optimizer.step()
    return (status("VmHWM") - start) / sum(param.numel() for param in params)
shapes = [(768, 256), (256, 256), (1024, 256), (256, 1024)] * 10
for _ in range(2):  # the first round imports, and compiles both our kernels and torch's for these shapes
    params = [torch.randn(shape, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    peaks = [peak(lambda own: front.Muon(own, compact=True), params), peak(torch.optim.Muon, params)]
print(*peaks)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not hasattr(torch.optim, "Muon"), reason="it reads /proc, for torch 2.9")
def test_a_compact_muon_peaks_below_torchs():
    ours, theirs = map(float, in_a_new_process(PEAK, MALLOC_MMAP_THRESHOLD_="65536"))
    assert 3 < ours < theirs

"""Fine-tunes a pretrained language model on a text file, with Hugging Face's Trainer and AdaTrack.

python docs/examples/finetune_gpt2.py my.txt
"""

import argparse
import ctypes
import resource
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import trackopt.torch

OPTIMIZERS = {"adatrack": (trackopt.torch.AdaTrack, {"decoupled_weight_decay": True}), "adamw": (torch.optim.AdamW, {})}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="a UTF-8 text file; its last tenth is held out")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on huggingface.co, or a folder")
parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adatrack")
parser.add_argument("--compact", action="store_true", help="bfloat16 weights, 8-bit state and no stored gradients")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--block", type=int, default=64, help="tokens in a sample")
parser.add_argument("--out", type=Path, default=Path("results/finetuned"), help="folder for the tuned model")
args = parser.parse_args()
if args.block < 2:
    parser.error("--block must be at least 2, so that there is a token to predict")
if args.compact and args.optimizer != "adatrack":
    parser.error("--compact needs --optimizer adatrack")
if args.compact and sys.platform == "linux":
    ctypes.CDLL(None).mallopt(-3, 2**17)  # M_MMAP_THRESHOLD: or glibc keeps the memory of freed gradients


class InBackwardTrainer(Trainer):
    def training_step(self, *arguments):
        with self.optimizer.step_in_backward():
            return super().training_step(*arguments)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


try:
    text = args.text.read_text(encoding="utf-8-sig")
except (OSError, UnicodeDecodeError) as error:
    parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
if len(tokens) < 2 * args.block:
    parser.error(f"{args.text} has {len(tokens)} tokens, and two blocks need {2 * args.block}")
samples = [{"input_ids": block, "labels": block} for block in tokens.unfold(0, args.block, args.block)]
held_out = max(1, len(samples) // 10)

kind, options = OPTIMIZERS[args.optimizer]
options, before_model = options | ({"compact": True} if args.compact else {}), peak_megabytes()
trainer = (InBackwardTrainer if args.compact else Trainer)(
    AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16 if args.compact else torch.float32),
    TrainingArguments(
        args.out,
        max_steps=args.steps,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        weight_decay=0.01,
        max_grad_norm=0 if args.compact else 1,  # clipping needs all gradients at once
        logging_steps=10,
        save_strategy="no",
    ),
    train_dataset=samples[:-held_out],
    eval_dataset=samples[-held_out:],
    processing_class=tokenizer,
    data_collator=torch.utils.data.default_collate,
    optimizer_cls_and_kwargs=(kind, {"lr": args.lr, **options}),
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
trainer.save_model()
print(f"Peak memory beyond the imports: {peak_megabytes() - before_model:.0f} MB")
print(f"Held-out loss with {args.optimizer}: {before:.4f} before, {after:.4f} after. The model is in {args.out}")

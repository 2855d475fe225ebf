"""Fine-tunes distilgpt2 with Hugging Face's Trainer, restarting at each resize.

ebbtide submit --gpus 1..4 --resize restart -- python examples/finetune_gpt2.py --text book.txt
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from ebbtide.transformers import EbbtideCallback

parser = argparse.ArgumentParser(description="Fine-tunes a small language model.")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--text", type=Path, help="a UTF-8 file [default: Python's own manual]")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--length", type=int, default=128, help="tokens in a sample")
options = parser.parse_args()

callback = EbbtideCallback(global_batch=12)
arguments = TrainingArguments(
    output_dir=callback.checkpoint_dir or "finetuned",
    max_steps=options.steps,
    per_device_train_batch_size=6,
    # Without this, workers that have no GPU would each train alone.
    use_cpu=not torch.cuda.is_available(),
    ddp_find_unused_parameters=False,
    save_strategy="no",
    logging_steps=5,
    disable_tqdm=True,
)

text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(topics.values())
tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"]
starts = range(0, len(tokens) - options.length + 1, options.length)
samples = [torch.tensor(tokens[start : start + options.length]) for start in starts]

trainer = Trainer(
    model=AutoModelForCausalLM.from_pretrained(options.model),
    args=arguments,
    train_dataset=[{"input_ids": sample, "labels": sample} for sample in samples],
    callbacks=[callback],
)
trainer.train()
trainer.save_model()

if trainer.is_world_process_zero():
    print(f"finished {trainer.state.global_step} steps; the model is in {arguments.output_dir}")

"""Fine-tunes a Hugging Face language model on the lines of a text file, in a loop that heals.

Every layout of the 4 replicas ends with the same weights, whichever instances you kill:

poprun-rs --num-instances 2 --num-replicas 4 --max-restarts 9 python job_text.py notes.txt
"""

import argparse
from pathlib import Path
from typing import Any

import popdist.torch
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, get_constant_schedule_with_warmup

IGNORED = -100


class Collator:
    def __init__(self, model: str) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(model)
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def __call__(self, lines: list[str]) -> dict[str, Tensor]:
        lines = [line + self.tokenizer.eos_token for line in lines]
        batch = self.tokenizer(
            lines, padding=True, truncation=True, max_length=64, return_tensors="pt"
        )
        return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, IGNORED)}


def predicted_tokens(batch: dict[str, Tensor]) -> Tensor:
    return (batch["labels"][:, 1:] != IGNORED).sum()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--max-steps", type=int)
    parser.add_argument("--output")
    options = parser.parse_args()
    lines = [line for line in options.text.read_text("utf-8-sig").splitlines() if line.strip()]
    collator = Collator(options.model)

    model: Any = AutoModelForCausalLM.from_pretrained(options.model)
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    scheduler = get_constant_schedule_with_warmup(optimizer, 5)

    job = popdist.torch.Job(model, optimizer, scheduler, output=options.output)
    for step in job.steps(lines, 4, options.epochs, options.max_steps, collate_fn=collator):
        for batch in step:
            loss = model(**batch).loss
            loss.backward()
            # The loss is a mean over tokens, and batches differ in how many they have.
            step.count(predicted_tokens(batch))
            step.record(loss=loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        if job.is_leader and step.number % 10 == 0:
            print(f"step {step.number}: loss {step.means['loss']:.3f}")


if __name__ == "__main__":
    main()

"""Runs both examples in one process. `gradient` also checks a step against plain PyTorch.

Arguments: the examples' folder, then a folder with `fashion`, `model` and `lines.txt`, then a mode.
`kill` has the leader killed in the second step of each example.
"""

import copy
import os
import signal
import sys
from pathlib import Path

import popdist.torch
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

sys.path.insert(0, sys.argv[1])
FILES, MODE = Path(sys.argv[2]), sys.argv[3]


def check_gradient(model, data, batch_size, loss_of, join, count=None, **options):
    """In eval mode, so that no layer depends on the batch."""
    plain, batches = copy.deepcopy(model.eval()), []
    for step in popdist.torch.Job(model).steps(data, batch_size, max_steps=1, **options):
        for batch in step:
            loss_of(model, batch).backward()
            batches.append(batch)
            if count:
                step.count(count(batch))
        loss_of(plain, join(batches)).backward()
        assert len(batches) == 4
        for own, expected in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(own.grad, expected.grad, rtol=1e-4, atol=1e-6)


def images():
    import job_images

    sys.argv = ["job_images.py", "--data", str(FILES / "fashion")]
    job_images.main()
    if MODE == "gradient":
        check_gradient(
            job_images.classifier(),
            job_images.training_set(FILES / "fashion"),
            32,
            lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
            lambda batches: [torch.cat(it) for it in zip(*batches, strict=True)],
        )


def text():
    import job_text

    model, lines = str(FILES / "model"), FILES / "lines.txt"
    sys.argv = ["job_text.py", str(lines), "--model", model]
    job_text.main()
    if MODE == "gradient":
        collator, seen = job_text.Collator(model), []
        check_gradient(
            job_text.AutoModelForCausalLM.from_pretrained(model),
            lines.read_text().splitlines(),
            4,
            lambda model, batch: model(**batch).loss,
            lambda _: collator(seen),
            job_text.predicted_tokens,
            collate_fn=lambda lines: seen.extend(lines) or collator(lines),
        )


def kill_the_leader(*_):
    updates.append(None)
    # Each example takes 4 steps.
    if len(updates) % 4 == 2 and popdist.getInstanceIndex() == 0:
        os.kill(os.getpid(), signal.SIGKILL)


updates = []
if MODE == "kill":
    register_optimizer_step_post_hook(kill_the_leader)
images()
text()

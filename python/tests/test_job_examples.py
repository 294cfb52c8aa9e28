"""The two examples of `Job`, on small files."""

import gzip
import re

import numpy as np
import pytest
from support import ROOT, attempt, launcher, program
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("examples"), np.random.default_rng(0)
    (folder / "fashion").mkdir()
    for split, samples in [("train", 200), ("t10k", 50)]:
        for kind, header, values in [
            ("images-idx3", 16, draw.integers(256, size=samples * 784)),
            ("labels-idx1", 8, draw.integers(10, size=samples)),
        ]:
            data = bytes(header) + values.astype(np.uint8).tobytes()
            (folder / f"fashion/{split}-{kind}-ubyte.gz").write_bytes(gzip.compress(data))

    words = ["end", *"abcdefghi"]
    lines = [" ".join(draw.choice(words[1:], draw.integers(2, 12))) + " \n" for _ in range(60)]
    (folder / "lines.txt").write_text("".join(lines))
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end")
    wrapped.save_pretrained(folder / "model")
    config = GPT2Config(
        vocab_size=10, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    GPT2LMHeadModel(config).save_pretrained(folder / "model")
    return folder


def train(files, instances, mode, *options):
    script = program("job_examples.py", ROOT / "examples", files, mode)
    finished = attempt(*launcher(instances, 4), "--no-tags", *options, *script)
    assert finished.returncode == 0, finished.stderr
    return re.findall(
        r"(?m)^trained 4 steps; weights_sha256 (\w+)", finished.stderr
    ), finished.stderr


def test_plain_pytorchs_gradient_and_one_hash_on_three_then_two_then_one_instance(files):
    alone, _ = train(files, 1, "gradient")
    healed, errors = train(files, 3, "kill", "--max-restarts", 2, "--min-instances", 1)
    assert len(alone) == 2 and healed == alone
    assert "restart 2 of 2, in place" in errors

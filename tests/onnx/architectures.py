"""Tiny models of common architectures, each with samples and labels of its usual task."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torchvision
import transformers
from torch import Tensor, nn
from torch.nn import functional

SAMPLES, CLASSES, WORDS, TOKENS = 6, 3, 20, 5


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU())
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(4, 6, 3, padding=1), nn.ReLU())
        self.up, self.out = nn.ConvTranspose2d(6, 4, 2, stride=2), nn.Conv2d(8, CLASSES, 1)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.down(x)
        return self.out(torch.cat([skip, self.up(self.middle(skip))], 1))


class DeepLab(nn.Module):
    """Dilated branches and a pooled one, brought back to the image's size."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, stride=2, padding=1)
        self.branches = nn.ModuleList(nn.Conv2d(4, 2, 3, padding=it, dilation=it) for it in [1, 2])
        self.pooled = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 2, 1))
        self.out = nn.Conv2d(6, CLASSES, 1)

    def forward(self, x: Tensor) -> Tensor:
        features = self.stem(x).relu()
        whole = functional.interpolate(self.pooled(features), features.shape[2:], mode="bilinear")
        joined = torch.cat([*(branch(features) for branch in self.branches), whole], 1)
        return functional.interpolate(self.out(joined.relu()), x.shape[2:], mode="bilinear")


class Yolo(nn.Module):
    """Two scales, and boxes that are decoded in place against a grid."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2, padding=1), nn.Mish())
        self.coarse = nn.Sequential(nn.Conv2d(4, 4, 3, stride=2, padding=1), nn.SiLU())
        self.up, self.out = nn.Upsample(scale_factor=2), nn.Conv2d(8, 2 * 5, 1)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(x)
        raw = self.out(torch.cat([fine, self.up(self.coarse(fine))], 1))
        rows, _, height, width = raw.shape
        raw = raw.view(rows, 2, 5, height, width).permute(0, 1, 3, 4, 2).sigmoid()
        grid = torch.stack(torch.meshgrid(torch.arange(4), torch.arange(4), indexing="xy"), 2)
        boxes = raw.clone()
        boxes[..., :2] = (raw[..., :2] + grid) / 4
        boxes[..., 2:4] = (raw[..., 2:4] * 2) ** 2
        return boxes.reshape(rows, -1, 5)


def autoencoder() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, stride=2, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(64, 16)),
        *(nn.Unflatten(1, (4, 2, 2)), nn.ConvTranspose2d(4, 12, 3, 2, 1, output_padding=1)),
        *(nn.Tanh(), nn.PixelShuffle(2), nn.Sigmoid()),
    )


class Tagger(nn.Module):
    """A class for each token, from a bidirectional LSTM of two layers."""

    def __init__(self) -> None:
        super().__init__()
        self.table, self.out = nn.Embedding(WORDS, 4), nn.Linear(10, CLASSES)
        self.lstm = nn.LSTM(4, 5, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.lstm(self.table(x))[0])


class Topics(nn.Module):
    """Several labels for a sequence, from a GRU's last state."""

    def __init__(self) -> None:
        super().__init__()
        self.gru, self.out = nn.GRU(4, 5, batch_first=True), nn.Linear(5, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.gru(x)[1][-1])


def swin() -> nn.Module:
    return torchvision.models.SwinTransformer(
        [2, 2], 8, [2], [2], [2, 2], mlp_ratio=1, stochastic_depth_prob=0, num_classes=CLASSES
    )


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        # With no mask, a decoder calls torch.diff, which the tracing exporter lacks.
        return self.model(x, attention_mask=torch.ones_like(x)).logits


SIZES = {
    **{"vocab_size": WORDS, "max_position_embeddings": TOKENS, "initializer_range": 0.2},
    **{"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2},
}
UNCACHED = {"use_cache": False, "tie_word_embeddings": False}


def bert() -> nn.Module:
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(
        **SIZES, **no_dropout, intermediate_size=12, num_labels=CLASSES
    )
    return Logits(transformers.BertForTokenClassification(config))


def gpt2() -> nn.Module:
    config = transformers.GPT2Config(**SIZES, **UNCACHED, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return Logits(transformers.GPT2LMHeadModel(config))


def llama() -> nn.Module:
    config = transformers.LlamaConfig(
        **SIZES, **UNCACHED, intermediate_size=12, num_key_value_heads=1
    )
    return Logits(transformers.LlamaForCausalLM(config))


def images() -> Tensor:
    return torch.rand(SAMPLES, 3, 8, 8)


def tokens() -> Tensor:
    # Token 0 pads. PyTorch does not train its row, and no exporter keeps that.
    return torch.randint(1, WORDS, (SAMPLES, TOKENS))


def some_ignored(labels: Tensor, mark: int) -> Tensor:
    return labels.masked_fill(torch.rand(labels.shape) < 0.3, mark)


def masks(x: Tensor) -> Tensor:
    return some_ignored(x.argmax(1), 255).to(torch.uint8)


def tags(x: Tensor) -> Tensor:
    return some_ignored(x % CLASSES, -100)


def next_tokens(x: Tensor) -> Tensor:
    return functional.pad(x[:, 1:], (0, 1), value=-100)


def pixel_loss(output: Tensor, y: Tensor) -> Tensor:
    return functional.cross_entropy(output, y.long(), ignore_index=255)


def token_loss(output: Tensor, y: Tensor) -> Tensor:
    return functional.cross_entropy(output.transpose(1, 2), y)


@dataclass
class Architecture:
    make: Callable[[], nn.Module]
    inputs: Callable[[], Tensor]
    labels: Callable[[Tensor], Tensor]
    loss: Callable[[Tensor, Tensor], Tensor]


ARCHITECTURES = {
    "u-net": Architecture(UNet, images, masks, pixel_loss),
    "deeplab": Architecture(DeepLab, images, masks, pixel_loss),
    "yolo": Architecture(Yolo, images, lambda _: torch.rand(SAMPLES, 32, 5), functional.mse_loss),
    "autoencoder": Architecture(autoencoder, images, lambda x: x**3, functional.mse_loss),
    "lstm": Architecture(Tagger, tokens, tags, token_loss),
    "gru": Architecture(
        *(Topics, lambda: torch.randn(SAMPLES, TOKENS, 4)),
        *(lambda x: (x[:, -1, :CLASSES] > 0).float(), functional.binary_cross_entropy_with_logits),
    ),
    "swin": Architecture(
        swin, images, lambda _: torch.arange(SAMPLES) % CLASSES, functional.cross_entropy
    ),
    "bert": Architecture(bert, tokens, tags, token_loss),
    "gpt-2": Architecture(gpt2, tokens, next_tokens, token_loss),
    "llama": Architecture(llama, tokens, next_tokens, token_loss),
}

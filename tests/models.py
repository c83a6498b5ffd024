"""Tiny random models, and inputs for them."""

import functools

import torch
import transformers as hf
from torch import nn

from depthc import PooledLinear, masked_mean
from depthc.passes.pipeline import apply_policy
from depthc.sources import SourceModel

WIDTH, DEPTH, VOCABULARY, CLASSES, MAX_LENGTH = 32, 4, 60, 3, 40

_COMMON = {
    "hidden_size": WIDTH,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "num_labels": CLASSES,
    "initializer_range": 0.2,  # Large enough that every block changes the answer.
}
_TEXT = {**_COMMON, "vocab_size": VOCABULARY, "max_position_embeddings": MAX_LENGTH}
_SPECIAL = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 2)

CONFIGS = {
    "bert": lambda: hf.BertConfig(**_TEXT),
    "roberta": lambda: hf.RobertaConfig(**_TEXT),
    "distilbert": lambda: hf.DistilBertConfig(**_TEXT, hidden_dim=48),
    "albert": lambda: hf.AlbertConfig(**_TEXT, embedding_size=16, num_hidden_groups=2),
    "deberta": lambda: hf.DebertaV2Config(
        **_TEXT,
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        position_biased_input=False,
        pooler_hidden_size=WIDTH,
    ),
    "modernbert": lambda: hf.ModernBertConfig(
        **_TEXT, **_SPECIAL, pad_token_id=0, local_attention=4
    ),
    "vit": lambda: hf.ViTConfig(**_COMMON, image_size=16, patch_size=4),
}


class OwnBlock(nn.Module):
    """Pre-norm, with attention written out by hand."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.SiLU(), nn.Linear(48, WIDTH))

    def forward(self, x, pad_mask):
        q, k, v = self.qkv(self.norm(x)).chunk(3, dim=-1)
        scores = (q @ k.transpose(1, 2) / 4).masked_fill(pad_mask[:, None], -1e9)
        x = x + scores.softmax(-1) @ v
        return x + self.mlp(x)


class OwnModel(nn.Module):
    """Its mask is True on padding, its head pools, and it returns a bare tensor."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(OwnBlock() for _ in range(DEPTH))
        self.out = nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens, pad_mask):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, pad_mask)
        real = (~pad_mask)[..., None]
        return self.out((x * real).sum(1) / real.sum(1))


ARCHITECTURES = [*CONFIGS, "own"]


_HEADS = {
    "vit": hf.AutoModelForImageClassification,
    "tagger": hf.AutoModelForTokenClassification,
    "answerer": hf.AutoModelForQuestionAnswering,
}


def build(name):
    torch.manual_seed(0)
    if name == "own":
        return OwnModel().eval()
    auto = _HEADS.get(name, hf.AutoModelForSequenceClassification)
    model = auto.from_config(CONFIGS.get(name, CONFIGS["bert"])())
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Fresh biases and norms are 0 and 1, which hides mistakes.
                parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


model = functools.cache(build)


def inputs(name, lengths=(7, 4), seed=0):
    generator = torch.Generator().manual_seed(seed)
    if name == "vit":
        return {"pixel_values": torch.randn(len(lengths), 3, 16, 16, generator=generator)}
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(3, VOCABULARY, real.shape, generator=generator)
    if name == "own":
        return {"tokens": ids, "pad_mask": ~real}
    padding = 1 if name == "roberta" else 0
    return {"input_ids": ids.where(real, padding), "attention_mask": real.long()}


def logits_of(output):
    return getattr(output, "logits", output)


@functools.cache
def program(name):
    return SourceModel(model(name)).capture(inputs(name), stack=None)


@functools.cache
def routed(name, policy):
    return apply_policy(program(name), policy)


def feed(name, lengths, seed=1):
    return {key: tensor.numpy() for key, tensor in inputs(name, lengths, seed).items()}


def gate(outputs=1, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return PooledLinear(WIDTH, outputs)


class LongerThan(nn.Module):
    """A gate whose decision a test can set through a row's length."""

    def __init__(self, tokens):
        super().__init__()
        self.register_buffer("tokens", torch.tensor(tokens))

    def forward(self, hidden, mask):
        return mask.sum(1) > self.tokens


class Hash(nn.Module):
    """Scores that split rows about evenly, whatever the model: a wave over the mean token."""

    def __init__(self, outputs=1, seed=0, width=WIDTH):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.weight = nn.Parameter(torch.randn(width, outputs, generator=generator))

    def forward(self, hidden, mask):
        return torch.sin(3 * masked_mean(hidden, mask) @ self.weight)

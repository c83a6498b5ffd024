"""Tiny random language models, and prompts for them."""

import functools

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from depthc.sources import SourceModel
from tests.models import DEPTH, VOCABULARY, WIDTH

CONTEXT, WINDOW, END = 128, 5, 2

_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": END}
_COMMON = {
    **_TOKENS,
    "hidden_size": WIDTH,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
_ALTERNATING = ["sliding_attention", "full_attention"] * (DEPTH // 2)

CONFIGS = {
    "gpt2": lambda: hf.GPT2Config(
        **_TOKENS, n_embd=WIDTH, n_layer=DEPTH, n_head=4, n_positions=CONTEXT, initializer_range=0.2
    ),
    "llama": lambda: hf.LlamaConfig(**_COMMON, tie_word_embeddings=True),
    "qwen2": lambda: hf.Qwen2Config(**_COMMON | {"num_attention_heads": 8}),  # Heads of size 4.
    "qwen3": lambda: hf.Qwen3Config(**_COMMON, head_dim=16),
    "mistral": lambda: hf.MistralConfig(**_COMMON, sliding_window=WINDOW),
    "gemma3": lambda: hf.Gemma3TextConfig(
        **_COMMON, head_dim=16, sliding_window=WINDOW, layer_types=_ALTERNATING
    ),
    "olmoe": lambda: hf.OlmoeConfig(**_COMMON, num_experts=4, num_experts_per_tok=2),
}


@functools.cache
def model(name):
    torch.manual_seed(0)
    built = hf.AutoModelForCausalLM.from_config(CONFIGS[name]())
    with torch.no_grad():
        for parameter in built.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return built.eval()


@functools.cache
def program(name):
    return SourceModel(model(name)).capture(None, stack=None)


def prompts(lengths, seed=0, side="left"):
    ids = torch.randint(
        3, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed)
    )
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    real = real.flip(1) if side == "left" else real
    return {"input_ids": ids * real, "attention_mask": real.long()}


def tokenizer():
    """One token a character. It has no pad token."""
    characters = "abcdefghijklmnopqrstuvwxyz 0123456789.,:?\nABCDQ#-{}\\"
    pieces = ["<unk>", "<s>", "</s>", *characters]
    pieces += [f"<{number}>" for number in range(len(pieces), VOCABULARY)]
    core = Tokenizer(models.WordLevel({piece: n for n, piece in enumerate(pieces)}, "<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.FixedLength(1), decoders.Fuse()
    made = hf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    made.chat_template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}bot:{% endif %}"
    )
    return made

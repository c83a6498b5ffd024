"""Each architecture against each op and backend. `python -m tests.architectures` prints it."""

import functools

import numpy as np
import torch
import transformers as hf

from depthc import DepthcError, Exit, Loop, Merge, Policy, Shapes, Skip
from depthc.backends.target import Target
from depthc.backends.torch import TorchEngine
from depthc.passes.pipeline import apply_policy
from depthc.sources import SourceModel
from tests.models import Hash

BLOCKS = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=48)  # noqa: C408
TEXT = BLOCKS | {
    "vocab_size": 60,
    "max_position_embeddings": 40,
    "pad_token_id": 1,
    "eos_token_id": 2,
    "bos_token_id": 0,
}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 16}
IMAGE = BLOCKS | {"image_size": 16, "patch_size": 4}
SEQ2SEQ = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [3, 3], "image_size": 32}
STEM = RESNET | {"depths": [1, 1], "out_indices": [2]}
ROWS, PICTURES = "SequenceClassification", "ImageClassification"

ARCHITECTURES = {
    "bert": ("QuestionAnswering", TEXT),
    "roberta": ("TokenClassification", TEXT),
    "distilbert": (ROWS, TEXT | {"hidden_dim": 48}),
    "albert": (ROWS, TEXT | {"embedding_size": 16}),
    "electra": (ROWS, TEXT | {"embedding_size": 16}),
    "mpnet": (ROWS, TEXT),
    "deberta-v2": (
        ROWS,
        TEXT | {"relative_attention": True, "pos_att_type": ["p2c"], "pooler_hidden_size": 32},
    ),
    "modernbert": (ROWS, TEXT | {"local_attention": 4, "cls_token_id": 0, "sep_token_id": 2}),
    "t5": (
        "TextEncoding",
        {"vocab_size": 60, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2},
    ),
    "bart": (ROWS, SEQ2SEQ | {"vocab_size": 60, "max_position_embeddings": 40}),
    "gpt2": ("CausalLM", TEXT),
    "llama": ("CausalLM", DECODER),
    "qwen3": ("CausalLM", DECODER),
    "gemma3_text": ("CausalLM", DECODER | {"sliding_window": 4}),
    "olmoe": ("CausalLM", DECODER | {"num_experts": 2, "num_experts_per_tok": 1}),
    "vit": (PICTURES, IMAGE),
    "deit": (PICTURES, IMAGE),
    "beit": (PICTURES, IMAGE | {"use_relative_position_bias": True}),
    "dinov2": (PICTURES, IMAGE),
    "swin": (
        PICTURES,
        {
            "image_size": 16,
            "patch_size": 2,
            "embed_dim": 8,
            "depths": [2],
            "num_heads": [2],
            "window_size": 4,
        },
    ),
    "convnext": (
        PICTURES,
        {"num_stages": 1, "hidden_sizes": [16], "depths": [2], "image_size": 16},
    ),
    "resnet": (PICTURES, RESNET),
    "segformer": (
        "SemanticSegmentation",
        {
            "num_encoder_blocks": 2,
            "depths": [2, 2],
            "sr_ratios": [2, 1],
            "hidden_sizes": [8, 16],
            "patch_sizes": [7, 3],
            "strides": [4, 2],
            "num_attention_heads": [1, 2],
            "mlp_ratios": [2, 2],
            "decoder_hidden_size": 8,
            "image_size": 32,
        },
    ),
    "yolos": (
        "ObjectDetection",
        IMAGE
        | {"image_size": [16, 16], "num_detection_tokens": 4, "use_mid_position_embeddings": False},
    ),
    "detr": (
        "ObjectDetection",
        SEQ2SEQ | {"num_queries": 5, "image_size": 32, "backbone_config": hf.ResNetConfig(**STEM)},
    ),
}
OPS = ("rows", "token thresholds", "top-k", "merge")
REASONS = {  # Any other refusal fails the test.
    "causal": "still to come",
    "experts": "chooses experts",
    "pixels": "reads a map of pixels",
    "positional": "the number or the order of its tokens",
    "stacks": "works on one stack",
}
BACKENDS = {"onnxruntime": "O", "jetson-xavier-nx": "T"}
HEADER = f"| architecture | head | stacks | {' | '.join(OPS)} |\n|{'---|' * (3 + len(OPS))}"


@functools.cache
def model(name):
    torch.manual_seed(0)
    head, settings = ARCHITECTURES[name]
    config = hf.AutoConfig.for_model(name, architectures=[], **settings)
    built = getattr(hf, f"AutoModelFor{head}").from_config(config).eval()
    with torch.no_grad():
        for weight in built.parameters():  # So that every block, bias and norm changes the answer.
            weight += 0.1 * torch.randn_like(weight)
    return built


def rules(captured, op):
    """On the first stack, and for rows on the last one too."""
    last = captured.origin.block_count - 1
    gate, late = Hash(width=captured.width_at(0)), Hash(width=captured.width_at(last), seed=1)
    if op == "rows":
        return [Skip(0, gate), Loop(last, late, 2)]
    if op == "token thresholds":
        return [Skip(0, gate, per_token=True), Exit(0, None, 0.5, gate)]
    return [Skip(0, gate, keep=0.5)] if op == "top-k" else [Merge(0, 0.5)]


def new_inputs(captured):
    """Another batch size and, for text, another length and padding than capture saw."""
    generator, feed = torch.Generator().manual_seed(1), {}
    for spec in captured.signature.inputs[: 2 if captured.origin.generates else None]:
        example = captured.origin.example[spec.name][[1, 0, 1]]
        if example.is_floating_point():
            example = torch.randn(example.shape, generator=generator)
        feed[spec.name] = (
            example[:, [0, 1, *range(example.shape[1])]] if example.ndim == 2 else example
        ).numpy()
    if "input_ids" in feed:  # All different: equal tokens can tie, and then rounding ranks them.
        feed["input_ids"][:, 1:-1] = np.arange(3, feed["input_ids"].shape[1] + 1)
    return feed


def check(captured, programs, backend):
    """Raises our own error for a refusal, and an AssertionError for a wrong answer."""
    target = Target(backend, threads=1, engine="onnxruntime")
    program, feed = programs(), new_inputs(captured)
    found, expected = target.build(program).engine.run(feed), TorchEngine(program).run(feed)
    real = program.signature.real(feed)
    for name, wanted in expected.items():
        kept = real if real is not None and wanted.shape[:2] == real.shape else ...
        np.testing.assert_allclose(
            found[name][kept], wanted[kept], rtol=2e-3, atol=2e-3, err_msg=name
        )


def outcome(captured, op):
    """The backends that pass, then the reason for any refusal."""
    passed, reason = [], ""
    policy = Policy(*rules(captured, op))
    programs = functools.cache(lambda: apply_policy(captured, policy))
    for backend, letter in BACKENDS.items():
        try:
            check(captured, programs, backend)
            passed.append(letter)
        except DepthcError as error:
            (reason,) = (short for short, text in REASONS.items() if text in str(error))
    return " ".join([*passed, *[f"({reason})"] * bool(reason)])


def row(name):
    captured = Shapes(max_length=40).limit(SourceModel(model(name)).capture(None, None))
    cells = [outcome(captured, op) for op in OPS]
    return f"| {' | '.join([name, ARCHITECTURES[name][0], str(len(captured.leads)), *cells])} |"


if __name__ == "__main__":
    print(HEADER, *map(row, ARCHITECTURES), sep="\n")

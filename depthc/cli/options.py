"""Arguments and options that several commands take."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[str, Argument(metavar="MODEL", help="A hub name or a folder.")]
Artifact = Annotated[Path, Argument(metavar="DIR", help="A compiled artifact.")]
Output = Annotated[Path, Option("--output", "-o", help="The artifact's folder.")]
TextColumns = Annotated[
    list[str] | None, Option("--text-column", help="The column of text; twice for a pair.")
]
LabelColumn = Annotated[str | None, Option(help="The column of labels.")]
Labels = Annotated[
    list[str] | None,
    Option("--label", metavar="NAME=CLASS", help="The model's class for a label; repeatable."),
]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Let the model run code of its own.")
]
Precision = Annotated[str, Option(help="fp32 or int8; fp16 on a GPU; int4 for a language model.")]
Target = Annotated[str, Option(help="onnxruntime, tensorrt, jetson-xavier-nx or torch.")]
Threads = Annotated[int | None, Option(min=1, help="Threads to run on; by default, all cores.")]
Stack = Annotated[
    str | None, Option(help="Which lists of blocks, with commas between; by default, all.")
]
Prompt = Annotated[
    str | None, Option(help="Makes a classifier of a language model; {text} stands for each row.")
]
Choices = Annotated[
    list[str] | None, Option("--choice", help="With --prompt, a class's word; in label order.")
]
CheckpointSeconds = Annotated[
    float, Option(min=0, help="The time between checkpoints, which go in DIR.checkpoints.")
]
Resume = Annotated[
    Path | None, Option(help="A checkpoint to go on from. The same command resumes by itself.")
]
Task = Annotated[
    str | None,
    Option(
        help="A language model's: perplexity, choice, letter, answer or short-answer.",
        show_default="the file's",
    ),
]
Engine = Annotated[
    str | None,
    Option(help="onnxruntime runs an artifact for TensorRT on the CPU.", show_default=False),
]
MaxBatch = Annotated[
    int | None, Option(help="For TensorRT, an engine's most rows.", show_default="32")
]
MaxLength = Annotated[
    int | None,
    Option(help="For TensorRT, the most tokens.", show_default="the model's, up to 1,024"),
]
UsualLength = Annotated[
    int | None, Option(help="For TensorRT, the length to tune for.", show_default="128")
]

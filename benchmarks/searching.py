"""Simulations a second, against a full transformers forward pass for each on the same paths.

python benchmarks/searching.py QUESTIONS_FILE [--questions N] [--simulations N]
"""

from __future__ import annotations

import argparse
import json
import random
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from depthc.evaluation.data import Columns
from depthc.evaluation.report import environment
from depthc.evaluation.running import sample_rows
from depthc.fitting.subject import Subject
from depthc.searching.experiment import Experiment
from depthc.searching.journal import Journal
from depthc.searching.reading import read_problem
from depthc.searching.settings import Settings
from depthc.sources import SourceModel


@torch.inference_mode()
def forward_pass(model: Any, path: tuple[int, ...], requests: list[Any]) -> int:
    """All of a question's choices in one batch, with the head on the columns that are scored."""
    layers = model.model.layers
    texts = [torch.tensor([*prompt, *ids[:-1]]) for prompt, ids in requests]
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
    first = min(len(prompt) for prompt, _ in requests) - 1
    model.model.layers = torch.nn.ModuleList(layers[block] for block in path)
    model.config.num_hidden_layers = len(path)
    logs = model(ids, use_cache=False, logits_to_keep=ids.shape[1] - first).logits.log_softmax(-1)
    model.model.layers, model.config.num_hidden_layers = layers, len(layers)
    scores = [
        own[len(prompt) - 1 - first + np.arange(len(wanted)), wanted].sum()
        for own, (prompt, wanted) in zip(logs, requests, strict=True)
    ]
    return int(np.argmax(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="QUESTIONS_FILE")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, default=16)
    parser.add_argument("--simulations", type=int, default=200)
    parser.add_argument("--checked", type=int, default=320, help="simulations to draw for the peer")
    args = parser.parse_args()
    source = SourceModel.of(args.model)
    subject = Subject.of(source, source.capture(None, None), "The benchmark")
    problem, count = read_problem(subject, args.data, None, "choice", Columns())
    settings = Settings(simulations=args.simulations, controls=False)
    experiment = Experiment(problem, settings.settled(subject.block_count, True), Journal(None, {}))

    began = time.perf_counter()
    found = experiment.for_each_input(sample_rows(range(count), args.questions))
    ours = found.cost["paths"] / (time.perf_counter() - began)

    trials = [(c.rows[0], path, a.value) for c in found.cases for path, (a,) in c.trials.items()]
    trials = random.Random(0).sample(trials, min(args.checked, len(trials)))
    model, began = source.module.float(), time.perf_counter()
    same = sum(forward_pass(model, path, problem.requests[row]) == a for row, path, a in trials)
    theirs = len(trials) / (time.perf_counter() - began)
    figures = {"ours": ours, "forward passes": theirs, "gain": ours / theirs}
    figures |= {"same answers": same, "of": len(trials), **found.cost}
    print(json.dumps(figures | environment(torch.get_num_threads())))


if __name__ == "__main__":
    main()

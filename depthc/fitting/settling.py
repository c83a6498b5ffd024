"""Fits a head before each block that gives a token's final answer, so that sure tokens can stop."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from depthc.compiler.piece import MASK
from depthc.fitting.observe import on_fitting_device
from depthc.fitting.products import fast_products, fitting_device
from depthc.fitting.subject import Subject
from depthc.passes.split_tokens import answers_by_token
from depthc.policies.gates import Margin, Unlikely
from depthc.policies.heads import Tagging
from depthc.policies.rules import Exit
from depthc.progress import track
from depthc.runtime.tasks import Answerer, Tagger
from depthc.training.divergence import between_ends, between_tags
from depthc.training.lessons import Lessons

HEAD_TOKENS = 120_000  # The most that teach the heads of a frozen model.
USUAL_THRESHOLD = 4.0  # In logits.
_STEP_TOKENS, _EPOCHS, _STEPS = 256, 3, (200, 1500)
_LEARNING_RATE, _WEIGHT_DECAY = 2e-3, 0.1
_FIRST_EXITS = (3 / 12, 4 / 12, 5 / 12, 6 / 12, 8 / 12)  # As shares of the blocks.
_DROPOUT = 0.1


def can_settle(subject: Subject) -> bool:
    padding = subject.captured.signature.padding
    suits = isinstance(subject.task, Tagger | Answerer) and subject.has_one_stream
    return suits and (padding is None or padding.ignored) and answers_by_token(subject.captured)


def settling_depths(subject: Subject) -> list[int]:
    """How many blocks every token may be made to take. Keys from earlier are too stale to use."""
    return sorted({max(1, round(share * subject.block_count)) for share in _FIRST_EXITS})


def token_exit(subject: Subject, after: int, head: Any = None) -> Exit:
    is_span = isinstance(subject.task, Answerer)
    head = head or Tagging(subject.width, 2 if is_span else len(subject.task.labels), apart=is_span)
    return Exit(after, head, USUAL_THRESHOLD, Unlikely() if is_span else Margin(), per_token=True)


@torch.no_grad()
def fit_token_exits(subject: Subject, lessons: Lessons) -> list[Exit]:
    """On the dense model's streams. Each starts as the one before."""
    encoder, device, exits = subject.encoder, fitting_device(), list[Exit]()
    totals = np.cumsum([row.length for row in lessons.rows])
    batches = encoder.batches(lessons.rows[: 1 + int(totals.searchsorted(HEAD_TOKENS))])
    targets = [np.column_stack([*lessons.targets[n].values()]) for batch in batches for n in batch]
    wanted = torch.from_numpy(np.vstack(targets)).to(device)
    with on_fitting_device(subject.captured) as program, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        feeds = (encoder.feed([lessons.rows[n] for n in batch]) for batch in batches)
        states = [program.embed(program.tensors(feed)) for feed in feeds]
        for block in track(program.plain_blocks[:-1], "Fitting exits for tokens"):
            with fast_products(subject.width, roughly=True):
                states = list(map(block, states))
            if block.index + 1 >= settling_depths(subject)[0]:
                rule = token_exit(
                    subject, block.index, copy.deepcopy(exits[-1].head if exits else None)
                )
                hidden = torch.cat([state.hidden[state.read(MASK)] for state in states])
                _train(rule.head, hidden.float(), wanted)
                exits.append(rule)
    return exits


@torch.enable_grad()
def _train(head: Any, hidden: Tensor, wanted: Tensor) -> None:
    """Most tokens are easy, so half of the draws go to those that it gets wrong as it starts."""
    loss = between_ends if head.settings["apart"] else between_tags
    with torch.no_grad():
        errors = loss(head.to(hidden.device).logits(hidden), wanted).clamp(min=0).sqrt().cpu()
    steps = int(np.clip(_EPOCHS * len(hidden) / _STEP_TOKENS, *_STEPS))
    draws = torch.multinomial(errors + errors.mean() + 1e-9, steps * _STEP_TOKENS, replacement=True)
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, steps, pct_start=0.1)
    for chosen in draws.split(_STEP_TOKENS):
        optimizer.zero_grad()
        loss(
            head.logits(functional.dropout(hidden[chosen], _DROPOUT)), wanted[chosen]
        ).mean().backward()
        optimizer.step()
        schedule.step()
    head.cpu()

"""Fits a head before each block that gives a token's final answer, so that sure tokens can stop."""

from __future__ import annotations

import copy

import numpy as np
import torch
from torch import Tensor, nn

from depthc.compiler.encoder import SplitTokens, TokenBlock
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

USUAL_THRESHOLD = 6.0  # In logits.
_STEP_TOKENS, _EPOCHS, _STEPS = 256, 3, (200, 1500)
_LEARNING_RATE, _WEIGHT_DECAY = 2e-3, 0.1
_LEAST_TOKENS = 64


def can_settle(subject: Subject) -> bool:
    padding = subject.captured.signature.padding
    suits = isinstance(subject.task, Tagger | Answerer) and subject.has_one_stream
    return suits and (padding is None or padding.ignored) and answers_by_token(subject.captured)


def token_exit(subject: Subject, after: int, head: Tagging | None = None) -> Exit:
    is_span = isinstance(subject.task, Answerer)
    head = head or Tagging(subject.width, 2 if is_span else len(subject.task.labels), apart=is_span)
    return Exit(after, head, USUAL_THRESHOLD, Unlikely() if is_span else Margin(), per_token=True)


@torch.no_grad()
def fit_token_exits(subject: Subject, lessons: Lessons, first: int) -> list[Exit]:
    """From before block `first`. Each learns from the tokens that the earlier ones let through."""
    encoder, device = subject.encoder, fitting_device()
    batches = encoder.batches(lessons.rows)
    targets = ([np.column_stack([*lessons.targets[n].values()]) for n in b] for b in batches)
    wanted = [torch.from_numpy(np.vstack(own)).to(device) for own in targets]
    head: Tagging | None = None
    exits = []
    with on_fitting_device(subject.captured) as program, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        split = SplitTokens(program.embed.piece, program.embed.row_axes, program.signature)
        states = [
            split(program.tensors(encoder.feed([lessons.rows[n] for n in b]))) for b in batches
        ]
        for depth in track(range(subject.block_count), "Fitting exits for tokens"):
            if depth:
                with fast_products(subject.width):
                    states = list(map(TokenBlock(program.plain_blocks[depth - 1]), states))
            if depth < first:
                continue
            hidden = torch.cat([state.hidden for state in states]).squeeze(1)
            if head is not None and len(hidden) < _LEAST_TOKENS:
                break
            rule = token_exit(subject, depth - 1, copy.deepcopy(head))
            assert isinstance(rule.head, Tagging)
            head = rule.head
            _train(
                head.to(device),
                hidden,
                torch.cat([w[s.rows] for w, s in zip(wanted, states, strict=True)]),
            )
            states = [
                state.keep(_scores(rule.gate, head, state.hidden) <= rule.threshold)
                for state in states
            ]
            head.cpu()
            exits.append(rule)
    return exits


def _scores(gate: nn.Module, head: Tagging, hidden: Tensor) -> Tensor:
    answers = head(hidden)
    return gate(*answers if isinstance(answers, tuple) else [answers]).flatten()


@torch.enable_grad()
def _train(head: Tagging, hidden: Tensor, wanted: Tensor) -> None:
    steps = int(np.clip(_EPOCHS * len(hidden) / _STEP_TOKENS, *_STEPS))
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, steps, pct_start=0.1)
    loss = between_ends if head.settings["apart"] else between_tags
    for chosen in torch.randint(len(hidden), (steps, _STEP_TOKENS)):
        optimizer.zero_grad()
        loss(head.logits(hidden[chosen]), wanted[chosen]).mean().backward()
        optimizer.step()
        schedule.step()

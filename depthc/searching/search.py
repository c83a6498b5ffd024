"""A search from end to end: divide the inputs, search, test on the others, and report."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from depthc.backends.target import Target
from depthc.errors import DataError, SearchError
from depthc.evaluation.report import environment
from depthc.evaluation.running import sample_rows
from depthc.fitting.observe import on_fitting_device
from depthc.fitting.outcome import build_policy
from depthc.packaging import package
from depthc.policies.policy import Policy
from depthc.policies.rules import Chain
from depthc.progress import track
from depthc.runtime.model import CompiledModel
from depthc.runtime.signature import KEEP_INPUT
from depthc.runtime.timer import latency_summary, speedup, time_in_turn
from depthc.searching.experiment import Experiment
from depthc.searching.findings import Findings, summary
from depthc.searching.journal import Journal
from depthc.searching.problems.problem import Problem
from depthc.searching.result import SearchResult
from depthc.searching.routers import lessons, train_routers
from depthc.searching.settings import Settings
from depthc.searching.trials import Case
from depthc.spans import format_blocks

_HELD_OUT_SHARE = 3  # By default, one input in this many.
_TIMED_ROWS, _TIMED_ROUNDS = 32, 3


@dataclass(frozen=True)
class Division:
    searched: list[int]
    held_out: list[int]
    repeats: int
    digest: str

    @classmethod
    def of(cls, problem: Problem, own: int, limit: int | None) -> Division:
        """The first `own` inputs are the data, and any others the holdout. None is in both."""
        count = len(problem.prompts)
        order = [*range(own, count), *range(own)]
        distinct = sorted({repr(problem.content(row)): row for row in reversed(order)}.values())
        data, held = [row for row in distinct if row < own], [row for row in distinct if row >= own]
        if not held:
            drawn = np.random.default_rng(0).permutation(data).tolist()
            size = max(1, min(len(data) // _HELD_OUT_SHARE, limit or count))
            data, held = sorted(drawn[size:]), sorted(drawn[:size])
        if not data:
            raise DataError("No input is left to search once one is held out. Add inputs.")
        data, held = (sample_rows(rows, limit or count) for rows in (data, held))
        keys = problem.keys or [None] * count
        content = [
            [(row, problem.content(row), keys[row]) for row in part] for part in (data, held)
        ]
        digest = hashlib.sha256(repr(content).encode()).hexdigest()[:16]
        return cls(data, held, count - len(distinct), digest)


def run_search(
    problem: Problem, division: Division, settings: Settings, target: Target, folder: Path | None
) -> SearchResult:
    subject, source = problem.subject, problem.subject.source
    settings = settings.settled(subject.block_count, problem.keys is not None)
    if settings.reward == "confidence" and not problem.has_confidence:
        raise SearchError("A regressor has no confidence. Choose another reward.")
    identity = {"model": source.fingerprint, "stack": subject.captured.origin.stack}
    journal = Journal(folder, identity | {"data": division.digest} | settings.decisive)
    with on_fitting_device(subject.plain):
        findings = _find(Experiment(problem, settings, journal), division)
        labelled = lessons(findings.found.cases, settings) if settings.routers else {}
        routes = train_routers(problem, labelled, settings) if labelled else None

    routers, right, report = None, None, dict[str, Any]()
    if routes:
        routed = Policy(*routes)
        routers = package(build_policy(subject, routed, target), routed, source, {})
        right, measured = _measure(routers, findings.held_out, target)
        report["routers"] = {"lessons": len(labelled), **measured}
    report = {
        "model": source.name,
        "blocks": subject.block_count,
        **findings.report(right),
        **report,
    }
    rows = division.searched + division.held_out
    report["repeated_inputs"] = division.repeats
    report["truncated_inputs"] = sum(problem.prompts[row].truncated for row in rows)
    report |= {"processes": journal.processes.num_processes, "resumed": journal.resumed}
    report |= {"environment": environment(target.threads), "summary": list(summary(report))}

    def policy(path: Any) -> Policy:
        return Policy(Chain(path), fingerprint=source.fingerprint)

    pareto = [policy(point["path"]) for point in report["pareto"]]
    cases = findings.found.cases if settings.scope == "input" else []
    paths = [_paths(case, settings) for case in sorted(cases, key=lambda case: case.rows[0])]
    result = SearchResult(report, pareto, policy(findings.best), paths, routers)
    if folder is not None and journal.processes.is_main_process:
        result.write(folder)
    return result


def _find(experiment: Experiment, division: Division) -> Findings:
    settings = experiment.settings
    if settings.scope == "dataset":
        found = experiment.for_all(division.searched)
        (shared,) = found.cases
    else:
        found = experiment.for_each_input(division.searched)
        shared = experiment.shared("shared", division.searched, experiment.candidates(found.cases))
    best = shared.best(settings, list(shared.trials)[1:])
    held_out = experiment.shared("held-out", division.held_out, [best, *shared.pareto(settings)])
    return Findings(settings, found, shared, best, held_out)


def _measure(
    routers: CompiledModel, held_out: Case, target: Target
) -> tuple[list[float], dict[str, Any]]:
    """The artifact's answers, and its time beside the dense one's on the same prompts."""
    problem, rows, subject = held_out.problem, held_out.rows, held_out.problem.subject
    values, blocks = problem.served(routers, rows)
    original = [answer.value for answer in held_out.trials[held_out.untouched]]
    last = {KEEP_INPUT: np.array(1)} if subject.captured.origin.generates else {}
    feeds = [
        subject.encoder.feed([problem.prompts[r]]) | last for r in sample_rows(rows, _TIMED_ROWS)
    ]
    runners = {
        "routers": routers.engine.run,
        "dense": build_policy(subject, Policy(), target).engine.run,
    }
    seconds = time_in_turn(runners, feeds, _TIMED_ROUNDS, lambda calls: track(calls, "Timing"))
    right = [
        problem.match(v, problem.keys[r]) for v, r in zip(values, rows, strict=True) if problem.keys
    ]
    return right, {
        "agreement": fmean(map(problem.match, values, original)),
        "mean_blocks": blocks,
        "latency": {name: latency_summary(times, len(feeds)) for name, times in seconds.items()},
        "speedup": speedup(seconds["dense"], seconds["routers"]),
    }


def _paths(case: Case, settings: Settings) -> dict[str, Any]:
    def point(path: Any) -> dict[str, Any]:
        reward, (answer,) = case.reward(path, settings), case.trials[path]
        return {"path": format_blocks(path), "reward": reward, "answer": answer.value}

    original = case.trials[case.untouched][0].value
    chosen = point(case.chosen(settings))
    front = list(map(point, case.pareto(settings)))
    return {"input": case.rows[0], "original": original, **chosen, "pareto": front}

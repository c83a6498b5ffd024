"""Finds stacks of blocks in a traced graph, from module calls and data flow alone.

A stack is a run of calls to sibling modules, or to one shared module, in which each call hands
exactly one value of one shape, the residual stream, to the next.
"""

from __future__ import annotations

import itertools
import math
import re
from dataclasses import dataclass

from torch import fx

from depthc.compiler.graphs import (
    Dims,
    constant_nodes,
    descendants,
    dims,
    example_shape,
    is_tensor,
    op_name,
    value,
)
from depthc.errors import CaptureError

# A stack with less than this share of the largest one's weights, and of its work, is a head's.
_LEAST_SHARE = 0.1

Call = list[fx.Node]


@dataclass(frozen=True)
class Stack:
    name: str
    boundaries: list[fx.Node]  # The stream as it enters block 0, then as it leaves each block.
    carried: set[fx.Node]  # Every node that depends on block 0's work.
    weight_count: int
    is_layers: bool  # Whether each block is one matrix, as in a head's small network.

    @property
    def work(self) -> int:
        """Roughly: every weight meets every token or pixel."""
        _, *sizes = example_shape(self.boundaries[0])
        return self.weight_count * math.prod(sizes[1:] if len(sizes) > 2 else sizes[:-1])


class _NotAStackError(Exception):
    """Says why a list of modules that looks like a stack is not one."""


def choose_stacks(graph: fx.Graph, names: str | None) -> list[Stack]:
    """Those named, with commas between them, or else all. They come in the order that they run."""
    stacks, refusals = _find_stacks(graph)
    chosen = _outermost(list(stacks.values()))
    found = ", ".join(f"{s.name!r} ({len(s.boundaries) - 1} blocks)" for s in chosen)
    if names is not None:
        wanted = dict.fromkeys(name.strip() for name in names.split(","))
        for name in (name for name in wanted if name not in stacks):
            reason = f"{refusals[name]}; " if name in refusals else ""
            raise CaptureError(f"{name!r} is not a block stack: {reason}found {found or 'none'}.")
        chosen = [stacks[name] for name in wanted]
    chosen.sort(key=lambda stack: stack.boundaries[1])
    if any(min(b.carried) <= a.boundaries[-1] for a, b in itertools.pairwise(chosen)):
        raise CaptureError(
            f"The model has block stacks that run within each other: {found}. Name one with "
            "stack= or --stack."
        )
    if chosen:
        return chosen
    reasons = "".join(f" In {where!r}, {why}." for where, why in list(refusals.items())[:2])
    raise CaptureError(
        "The model has no block stack: expected two or more modules called in a row (as in an "
        f"nn.ModuleList), each passing one tensor of the same shape to the next.{reasons}"
    )


def _find_stacks(graph: fx.Graph) -> tuple[dict[str, Stack], dict[str, str]]:
    constants = constant_nodes(graph)
    stacks, refusals = {}, {}
    for name, calls in _sibling_calls(graph).items():
        weighted = [call for call in calls if _matrices(call, constants)]
        shape, run = _longest_even_run(weighted, constants)
        if len(run) < 2:
            continue
        try:
            stacks[name] = _split(graph, name, run, shape, constants)
        except _NotAStackError as reason:
            refusals[name] = str(reason)
    return stacks, refusals


def _outermost(stacks: list[Stack]) -> list[Stack]:
    stacks = [stack for stack in stacks if not stack.is_layers] or stacks
    weights = _LEAST_SHARE * max((stack.weight_count for stack in stacks), default=0)
    work = _LEAST_SHARE * max((stack.work for stack in stacks), default=0)
    kept: list[Stack] = []
    for stack in stacks:  # A parent is met before its children.
        nested = any(min(o.carried) <= min(stack.carried) <= o.boundaries[-1] for o in kept)
        if not nested and (stack.weight_count >= weights or stack.work >= work):
            kept.append(stack)
    return kept


def _sibling_calls(graph: fx.Graph) -> dict[str, list[Call]]:
    """The nodes of each module call, grouped by the module's path without its final number."""
    groups: dict[tuple[str, bool], dict[str, Call]] = {}
    for node in graph.nodes:
        if node.op != "call_function" or op_name(node) == "sym_size":
            continue
        # The key tells calls of one module apart. The first two entries are our wrapper and the
        # model itself.
        for key, (path, _) in list(node.meta.get("nn_module_stack", {}).items())[2:]:
            name, numbered = re.subn(r"[._]?\d+$", "", path.partition(".")[2])
            # `numbered` keeps a Sequential's own call apart from its children's.
            groups.setdefault((name, bool(numbered)), {}).setdefault(key, []).append(node)
    return {name: list(calls.values()) for (name, _), calls in groups.items() if len(calls) > 1}


def _inputs_of(nodes: Call) -> list[fx.Node]:
    inside = set(nodes)
    return sorted({source for node in nodes for source in node.all_input_nodes} - inside)


def _matrices(call: Call, constants: set[fx.Node]) -> set[fx.Node]:
    return {node for node in _inputs_of(call) if node in constants and len(dims(node)) > 1}


def _streams(nodes: Call, shape: Dims, constants: set[fx.Node]) -> list[fx.Node]:
    """The inputs of these nodes that could be the residual stream."""
    return [
        node
        for node in _inputs_of(nodes)
        if is_tensor(node) and dims(node) == shape and value(node).is_floating_point()
        if node not in constants
    ]


def _longest_even_run(calls: list[Call], constants: set[fx.Node]) -> tuple[Dims, list[Call]]:
    """The most consecutive calls that all take and give one shape, and that shape."""

    def kept_shape(call: Call) -> Dims:
        shape = dims(call[-1])
        return shape if _streams(call, shape, constants) else ()

    runs = [(shape, list(run)) for shape, run in itertools.groupby(calls, kept_shape) if shape]
    return max(runs, key=lambda found: len(found[1]), default=((), []))


def _split(
    graph: fx.Graph, name: str, calls: list[Call], shape: Dims, constants: set[fx.Node]
) -> Stack:
    """Place the boundaries. Work between two calls, as in `x = x + layer(x)`, joins the first."""
    # What every block reads, as a decoder reads its encoder, is not the stream.
    first_inputs = set(_streams(calls[0], shape, constants)) - set(_inputs_of(calls[1]))
    first_inputs = first_inputs or set(_streams(calls[0], shape, constants))
    readers = [node for node in calls[0] if not first_inputs.isdisjoint(node.all_input_nodes)]
    carried = descendants(graph, readers)
    flow = [node for node in graph.nodes if node in carried]
    cuts = [node for node in bottlenecks(flow) if dims(node) == shape]

    ends = []
    for index, (call, following) in enumerate(itertools.pairwise(calls)):
        start = next((node for node in following if node in carried), None)
        between = [cut for cut in cuts if start is not None and call[-1] <= cut < start]
        if not between:
            raise _NotAStackError(
                f"block {index} does not hand exactly one value to block {index + 1} alone"
            )
        ends.append(between[-1])
    ends.append(_last_end(flow, cuts, calls, ends[-1]))

    first, second = (
        [node for node in flow if low < node <= high]
        for low, high in itertools.pairwise([next(iter(graph.nodes)), *ends[:2]])
    )
    shared = _inputs_of([*second, *calls[1]])
    entries = [node for node in _streams(first, shape, constants) if node not in shared]
    if not entries or not descendants(graph, entries[:1]).issuperset(entries):
        raise _NotAStackError("block 0's input cannot be told apart from its side inputs")
    matrices = set().union(*(_matrices(call, constants) for call in calls))
    return Stack(
        name,
        [entries[0], *ends],
        carried,
        sum(value(m).numel() for m in matrices),
        len(matrices) == len(calls),
    )


def bottlenecks(flow: list[fx.Node]) -> list[fx.Node]:
    """The nodes that everything after them in the flow passes through."""
    position = {node: index for index, node in enumerate(flow)}
    found, furthest_use = [], 0
    for index, node in enumerate(flow):
        if furthest_use <= index:
            found.append(node)
        furthest_use = max([furthest_use, *(position.get(user, 0) for user in node.users)])
    return found


def _last_end(
    flow: list[fx.Node], cuts: list[fx.Node], calls: list[Call], previous_end: fx.Node
) -> fx.Node:
    """Where the last block ends: after the same trailing work as the block before it."""
    trailing = [node.target for node in flow if calls[-2][-1] < node <= previous_end]
    after = [node for node in flow if node > calls[-1][-1]][: len(trailing)]
    if after and [node.target for node in after] == trailing and after[-1] in cuts:
        return after[-1]
    end = next((cut for cut in cuts if cut >= calls[-1][-1]), None)
    if end is None:
        raise _NotAStackError("the model's head reads more than the last block's output")
    return end

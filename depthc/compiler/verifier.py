"""The rules of the IR. The verifier allows what is listed here and nothing else."""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from depthc.compiler import ops
from depthc.compiler.attention import ATTENDED
from depthc.compiler.fixed import FixedRouting, TopTokens
from depthc.compiler.graphs import dims, results
from depthc.compiler.opening import OpenBlock
from depthc.compiler.piece import HIDDEN, MASK, QUERIES, VISITS, Piece
from depthc.compiler.printer import describe
from depthc.compiler.program import Program
from depthc.errors import ProgramError

MAX_TURNS = 64

_BODY_OPS = (
    ops.Block,
    ops.Parallel,
    ops.Skip,
    ops.Loop,
    ops.Route,
    ops.Exit,
    ops.Leave,
    ops.Watch,
    ops.ReadPath,
    ops.Bridge,
    FixedRouting,
)


def verify(program: Program) -> Program:
    """Raise a ProgramError that names the first op to break a rule."""
    body = program.body
    for place, op in enumerate(body):
        for problem in _problems(program, op, body[:place], body[place + 1 :]):
            raise ProgramError(f"`{describe(op)}`: {problem}.")
    return program


def _problems(
    program: Program, op: ops.Op, before: list[ops.Op], after: list[ops.Op]
) -> Iterator[str]:
    if not isinstance(op, _BODY_OPS):
        yield "this op may not stand between the embedding and the head"
    yield from _unknown_inputs(program, op, before)
    yield from _misplaced_narrow_blocks(op, after)
    if isinstance(op, ops.SpanControl):
        yield from _span_problems(op)
    yield from _scope_problems(program, op, before)
    if isinstance(op, ops.Bridge) and op.stack and any(isinstance(o, ops.Exit) for o in before):
        yield "rows may only exit in the last stack; name an earlier one with stack= to exit there"
    if isinstance(op, ops.Leave | TopTokens):
        yield from _score_problems(op.gate)
    if isinstance(op, ops.Exit):
        yield from _exit_problems(program, op, before)
    if isinstance(op, ops.Watch) and any(isinstance(other, ops.Exit) for other in before):
        yield "a watch needs every row, so it may not follow an exit"


def _unknown_inputs(program: Program, op: ops.Op, before: list[ops.Op]) -> Iterator[str]:
    known = {HIDDEN, MASK, ATTENDED, QUERIES, *program.embed.row_axes}
    known |= {name for other in before if isinstance(other, ops.Bridge) for name in other.row_axes}
    known |= {VISITS} if before and isinstance(before[0], ops.ReadPath) else set()
    # These read what the op itself has just made.
    inner = [block.piece for block in op.modules() if isinstance(block, OpenBlock)]
    inner += [op.gate] if isinstance(op, ops.Exit) else []
    for piece in () if isinstance(op, FixedRouting) else op.modules():
        if isinstance(piece, Piece) and piece not in inner:
            for name in sorted(set(piece.input_names) - known):
                yield f"it reads {name}, which the embedding does not make"


def _misplaced_narrow_blocks(op: ops.Op, after: list[ops.Op]) -> Iterator[str]:
    blocks = op.body if isinstance(op, ops.SpanControl | ops.Parallel) else [op]
    runs_last = not after and isinstance(op, ops.Block | ops.Skip)
    for block in blocks[:-1] if runs_last else blocks:
        if isinstance(block, ops.Block) and block.position is not None:
            yield "only the head may read a block that ends on one position"


def _span_problems(op: ops.SpanControl) -> Iterator[str]:
    if not op.body or any(not isinstance(block, ops.Block) for block in op.body):
        yield "a span holds one or more plain blocks"
    if isinstance(op, ops.Loop) and not 1 <= op.cap <= MAX_TURNS:
        yield f"the cap must be from 1 to {MAX_TURNS}"
    if not isinstance(op, ops.Route):
        yield from _score_problems(op.gate)
    elif _shapes(op.gate) not in [[["rows", n]] for n in range(2, MAX_TURNS + 2)]:
        yield (
            f"the router gives {_shown(op.gate)}; expected [rows, n], with scores for "
            f"0 to n - 1 turns, and 2 <= n <= {MAX_TURNS + 1}"
        )


def _scope_problems(program: Program, op: ops.Op, before: list[ops.Op]) -> Iterator[str]:
    by_row = isinstance(op, ops.Control) and not op.per_token
    if by_row and any(isinstance(other, ops.Leave) for other in before):
        yield "tokens may have left by here, so the gate must be per_token"
    if program.routes_tokens and (by_row or isinstance(op, ops.Parallel | FixedRouting)):
        yield "beside a threshold for each token, every rule must have one"
    if {ops.Exit, ops.Leave} <= {type(other) for other in (*before, op)}:
        yield "either every exit has a head, or none has"


def _exit_problems(program: Program, op: ops.Exit, before: list[ops.Op]) -> Iterator[str]:
    earlier = sum(isinstance(other, ops.Exit) for other in before)
    if op.history > earlier:
        yield f"its history is {op.history}, and the exits before it number {earlier}"
    if op.history and (op.per_token or len(program.signature.outputs) > 1):
        yield "a history needs whole rows, and a model with one output"
    wanted = _shapes(program.head.piece)
    if op.per_token and _shapes(op.head) != [[shape[0], 1, *shape[2:]] for shape in wanted]:
        yield (
            f"for rows of one token the head gives {_shown(op.head)}; for whole rows the model "
            f"gives {_shown(program.head.piece)}"
        )
    if not op.per_token and _shapes(op.head) != wanted:
        yield f"the head gives {_shown(op.head)}; the model gives {_shown(program.head.piece)}"
    yield from _score_problems(op.gate)


def _score_problems(gate: Piece) -> Iterator[str]:
    if _shapes(gate) != [["rows"]]:
        yield f"the gate gives {_shown(gate)}; expected [rows], one score a row"


def _shapes(piece: Piece) -> list[list[int | str]]:
    """The shapes of a piece's results, in terms that compare across pieces."""
    rows = dims(next(iter(piece.graph.nodes)))[0]

    def shape(node: fx.Node) -> list[int | str]:
        return [
            size if isinstance(size, int) else "rows" if size == rows else "tokens"
            for size in dims(node)
        ]

    return [shape(node) for node in results(piece.graph)]


def _shown(piece: Piece) -> str:
    return " and ".join(f"[{', '.join(map(str, shape))}]" for shape in _shapes(piece))

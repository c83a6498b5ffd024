import pytest

from depthc import Margin
from depthc.compiler import ops
from depthc.compiler.modules import answer_reader, stream_reader
from depthc.compiler.verifier import verify
from depthc.errors import ProgramError
from tests import models


@pytest.fixture(scope="module")
def broken_bodies():
    program = models.program("bert")
    block = program.body[0]
    gate = stream_reader(program, 0, models.gate(), scores=True)
    head = stream_reader(program, 0, models.gate(models.CLASSES))
    narrow_head = stream_reader(program, 0, models.gate(2))
    margin = answer_reader(head, Margin())
    narrow = ops.Block(0, block.piece, position=0)
    return {
        "may not stand between": [ops.Op()],
        "reads side_": [models.program("modernbert").body[0]],
        "one or more plain blocks": [ops.Skip([], gate)],
        "cap must be from 1 to 64": [ops.Loop([block], gate, 65)],
        r"gate gives \[rows, 3\]; expected \[rows\]": [ops.Skip([block], head)],
        r"router gives \[rows\]": [ops.Route([block], gate)],
        r"head gives \[rows, 2\]; the model gives \[rows, 3\]": [ops.Exit(narrow_head, margin, 0)],
        "may not follow an exit": [ops.Exit(head, margin, 0), ops.Watch(head)],
        "only the head may read": [narrow, block],
        "ends on one position": [ops.Loop([narrow], gate, 2)],
    }


def test_each_rule_has_a_program_that_breaks_it(broken_bodies):
    for message, body in broken_bodies.items():
        with pytest.raises(ProgramError, match=message):
            verify(models.program("bert").with_body(body))

import json

import pytest
import safetensors.torch
import torch

from depthc import (
    Chain,
    ChanceMargin,
    ConstantGate,
    Exit,
    LabelMargin,
    Loop,
    Merge,
    Policy,
    Retry,
    Route,
    Skip,
)
from depthc.errors import PolicyError
from tests.models import Hash, gate


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.safetensors"


def test_every_rule_survives_a_round_trip(path):
    shared = gate(seed=1)
    policy = Policy(
        Chain("0-3,3"),
        Skip(0, shared),
        Loop(1, shared, cap=4),
        Route(2, gate(3)),
        Skip(3, ConstantGate(-1)),
        Exit(1, gate(3), float("inf"), LabelMargin()),
        fingerprint="abc",
    )
    policy.save(path)
    loaded = Policy.of(str(path))
    assert (repr(loaded), loaded.fingerprint) == (repr(policy), "abc")
    assert loaded.rules[1].gate is loaded.rules[2].gate
    assert loaded.rules[4].gate.settings == {"score": -1}
    torch.testing.assert_close(loaded.rules[1].gate.state_dict(), shared.state_dict())


def test_a_users_module_is_supplied_and_receives_the_stored_weights(path):
    Policy(Skip(0, Hash(seed=7))).save(path)
    with pytest.raises(PolicyError, match=r"your own modules \['Hash'\].*modules="):
        Policy.load(path)
    with pytest.raises(PolicyError, match=r"do not fit.*size mismatch"):
        Policy.load(path, modules=[Hash(outputs=2)])
    blank = Hash(seed=0)
    assert torch.equal(Policy.load(path, [blank]).rules[0].gate.weight, Hash(seed=7).weight)
    assert torch.equal(blank.weight, Hash(seed=0).weight)


def test_a_merge_keeps_its_focus_and_one_of_format_5_has_all_of_it(path):
    policy = Policy(Merge("0-1", 0.5, focus=[0.1, 0.9]), Retry(0.2, ChanceMargin()))
    policy.save(path)
    assert repr(Policy.load(path)) == repr(policy)
    stored = header(format=5, rules=[{"rule": "Merge", "blocks": [0, 1], "keep": [0.7, 0.5]}])
    safetensors.torch.save_file({}, path, {"depthc_policy": json.dumps(stored)})
    assert Policy.load(path).rules[0].focus == [1, 1]


def header(**changes):
    return {"format": 1, "fingerprint": None, "rules": [], "modules": [], **changes}


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (header(format=99), "policy format 99.*Upgrade"),
        (header(rules=[{"rule": "eval"}]), "damaged"),
        (header(modules=[{"class": "os.system", "settings": {}}]), "damaged"),
        (header(modules=[{"class": "PooledLinear", "settings": {"width": 10**12}}]), "do not fit"),
        (header(rules=[{"rule": "Chain", "blocks": [-1]}]), "whole number"),
        ([], "damaged"),
    ],
)
def test_a_bad_header_is_refused(path, stored, message):
    safetensors.torch.save_file({}, path, {"depthc_policy": json.dumps(stored)})
    with pytest.raises(PolicyError, match=message):
        Policy.load(path)


def test_a_cut_or_missing_file_is_refused(path):
    with pytest.raises(PolicyError, match="no policy file"):
        Policy.of(str(path))
    Policy(Skip(0, gate())).save(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(PolicyError, match="damaged"):
        Policy.load(path)

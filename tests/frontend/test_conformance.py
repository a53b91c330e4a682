import functools

import pytest
import torch

import torch_neuronsim
from conformance_cases import CASES

ON_THE_HOST = {
    "data_dependent_shapes_with_breaks": {"aten._unique2": 2},
    "custom_op_writes_through_a_view": {"conformance.add_and_total": 4},
}


@pytest.mark.parametrize("target", [pytest.param("trn1", marks=pytest.mark.long), "trn2"])
@pytest.mark.parametrize("name", CASES)
def test_case_runs_on_the_device(name, target):
    compile = functools.partial(
        torch.compile, backend="neuronsim", options={"target": target, "fallback": "allow"}
    )
    with torch_neuronsim.profile() as profile:
        CASES[name](compile)
    summary = profile.summary()
    assert summary["host_ops"] == ON_THE_HOST.get(name, {})
    assert summary["instructions"] > 0

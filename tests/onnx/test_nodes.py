"""Runs the `onnx` package's node tests."""

import numpy as np
import onnx
import pytest
import runner
from node_cases import CASES, LISTED, prepared


def test_every_listed_op_has_tests():
    assert {case.model.graph.node[0].op_type for case in CASES} == set(LISTED)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case, tmp_path):
    for model, inputs, expected in prepared(case):
        onnx.save(model, tmp_path / "model.onnx")
        results = runner.outputs(tmp_path / "model.onnx", inputs)
        for got, want in zip(results, expected, strict=True):
            want = want.astype(np.float32) if want.dtype == np.float64 else want
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, rtol=case.rtol, atol=case.atol)
            else:
                np.testing.assert_array_equal(got, want)

"""The `onnx` package's own node tests, for every op and type that docs/models.md lists."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE}
INDICES = {TensorProto.INT64, TensorProto.INT32}
TYPES = {
    "floats": FLOATS,
    "integers": INDICES | {TensorProto.UINT8},
    "`uint8`": {TensorProto.UINT8},
    "`bool`": {TensorProto.BOOL},
    "all": FLOATS | INDICES | {TensorProto.UINT8, TensorProto.BOOL},
}

# The first input that decides a shape. The tests feed these as data, where a model has constants.
FIRST_SETTING = {"ConstantOfShape": 0, "If": 0, "Range": 0} | dict.fromkeys(
    ["CumSum", "Dropout", "Expand", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile"]
    + ["Resize", "TopK", "Trilu", "Unsqueeze"],
    1,
)


def listed_types():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    rows = re.findall(r"^\| (`.*`) \| (.*) \|$", page.split("## Ops")[1].split("##")[0], re.M)
    return {
        op.strip("`"): set().union(*(TYPES[name] for name in types.split(", ")))
        for ops, types in rows
        for op in ops.split()
    }


LISTED = listed_types()


def is_listed(case):
    graph = case.model.graph
    if len(graph.node) > 1 or graph.node[0].op_type not in LISTED or graph.node[0].domain:
        return False
    types = {port.type.tensor_type.elem_type for port in [*graph.input, *graph.output]}
    first = [port.type.tensor_type.elem_type for port in graph.input[:1]]
    op = graph.node[0].op_type
    return types <= TYPES["all"] and set(first) <= LISTED[op]


def expects_training(case):
    return case.name.startswith("test_training_dropout") and "zero_ratio" not in case.name


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = [it for it in collect_testcases(None) if is_listed(it) and not expects_training(it)]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def with_constant_settings(model, inputs):
    model, node = onnx.ModelProto.FromString(model.SerializeToString()), model.graph.node[0]
    first = 1 if node.op_type.startswith("Reduce") else FIRST_SETTING.get(node.op_type)
    for name in [] if first is None else filter(None, node.input[first:]):
        model.graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
    return model


def prepared(case):
    """Each data set of a case, as a model, its inputs by name and its expected outputs."""
    names = [port.name for port in case.model.graph.input]
    for given, expected in case.data_sets:
        inputs = dict(zip(names, map(as_array, given), strict=True))
        yield with_constant_settings(case.model, inputs), inputs, list(map(as_array, expected))

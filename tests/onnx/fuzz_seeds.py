"""Writes the models of the node tests into a folder, as the fuzzer's starting points."""

import sys
from pathlib import Path

from node_cases import CASES, prepared
from onnx import numpy_helper

folder = Path(sys.argv[1])
folder.mkdir(parents=True)
for case in CASES:
    model, inputs, _ = next(prepared(case))
    (folder / case.name).write_bytes(model.SerializeToString())
    # With their inputs as weights, the ops are differentiated too.
    model.graph.initializer.extend(numpy_helper.from_array(it, name) for name, it in inputs.items())
    if model.ByteSize() < 4096:
        (folder / f"{case.name}_stored").write_bytes(model.SerializeToString())

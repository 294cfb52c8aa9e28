"""Calls the runtime's `onnx_runner` example, whose path is in ONNX_RUNNER."""

import os
import subprocess

import numpy as np
import onnxruntime
from safetensors.numpy import load_file, save_file


def call(model, inputs, action, result):
    given = model.with_name("inputs.safetensors")
    save_file({name: np.array(value, order="C") for name, value in inputs.items()}, given)
    command = [os.environ["ONNX_RUNNER"], model, given, action, model.with_name(result)]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    return model.with_name(result)


def outputs(model, inputs):
    results = load_file(call(model, inputs, "outputs", "outputs.safetensors"))
    return [results[str(number)] for number in range(len(results))]


def gradients(model, inputs, probe):
    return load_file(call(model, {**inputs, "probe": probe}, "gradients", "gradients.safetensors"))


def export(model, inputs):
    return call(model, inputs, "export", "exported.onnx")


def reference_outputs(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options).run(None, inputs)


def assert_matches(got, want, share=1e-4):
    """Every element lies within `share` of the largest one that is expected."""
    assert got.shape == want.shape
    error, largest = np.abs(got - want).max(), np.abs(want).max()
    assert largest > 0 and error <= share * largest, f"off by {error}, of {largest}"

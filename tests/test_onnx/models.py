"""Builds small models from ONNX's text form, and runs them here and in the oracle."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

import tremula.onnx as importer
from tremula.plan import SGD, Group, Optimizer, Plan, Tuning
from tremula.runtime.executable import Executable
from tremula.runtime.state import State

DIRECT = Tuning(backend="direct")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def positive(*shape, seed=0):
    return np.abs(normal(*shape, seed=seed)) + 0.5


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def build(nodes, inputs, weights=None, outputs=("y",), opset=17, functions="", domains=()):
    """``inputs`` and ``weights`` map names to arrays. Output types are left to inference."""
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in domains)])
    model = onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{imports}]> test () => () {{ {nodes} }} {functions}"
    )
    for name, array in inputs.items():
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, element, array.shape))
    for name, array in (weights or {}).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return model


def oracle(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def execute(program, state, inputs, plan=None, hyper=()):
    executable = Executable(program, plan or Plan(tuning=DIRECT), State(state), hyper)
    executable.attach([torch.device("cpu")] * executable.ipus)
    results = executable.run([importer.from_numpy(array) for array in inputs.values()])
    return executable, results


def run(model, inputs, **options):
    """The outputs from the engine, with no input compiled in as a constant."""
    imported = importer.import_model(model, inputs, **options)
    _, results = execute(imported.program, imported.state, inputs)
    pairs = zip(results, imported.program.outputs, strict=True)
    return [importer.to_numpy(result.reshape(spec.shape)) for result, spec in pairs]


def eagerly(model, inputs):
    """The outputs of the model as a module."""
    module = model if isinstance(model, torch.nn.Module) else importer.load(model)
    results = module(**{name: importer.from_numpy(np.asarray(x)) for name, x in inputs.items()})
    return [importer.to_numpy(x) for x in (results if isinstance(results, tuple) else [results])]


def sgd_step(program, state, inputs, rate=1.0, **plan):
    """The state after one weight update."""
    group = Group(program.trainable, frozenset({"momentum", "weight_decay"}))
    hyper = {"lr": rate, "momentum": 0, "dampening": 0, "weight_decay": 0, "velocity_scaling": 1}
    plan = Plan(optimizer=Optimizer(SGD(), (group,)), tuning=DIRECT, **plan)
    return execute(program, state, inputs, plan, [hyper])[0].read_state()


def gradients(model, inputs, names, loss="y"):
    """The engine's gradients, read off one step of SGD."""
    imported = importer.import_model(model, inputs, loss=loss, trainable=names)
    after = sgd_step(imported.program, imported.state, inputs)
    return [(imported.state[name] - after[name]).numpy() for name in names]


def assert_same(actual, expected, tolerance=1e-4):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance / 10, strict=True)

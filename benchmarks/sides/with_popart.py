"""Tremula, through PopART."""

from collections.abc import Callable

import numpy as np
import onnx

import popart
from benchmarks.sides.onnx_files import model_and_inputs
from benchmarks.sides.side import Changes, Result, Side, output_result
from benchmarks.workload import BETAS, DECAY, EPS, Workload


def _lamb(rate: float) -> popart.Adam:
    values = {
        "defaultLearningRate": rate,
        "defaultBeta1": BETAS[0],
        "defaultBeta2": BETAS[1],
        "defaultEps": EPS,
        "defaultWeightDecay": DECAY,
        "defaultMaxWeightNorm": 65500.0,
    }
    return popart.Adam({k: (v, True) for k, v in values.items()}, mode=popart.AdamMode.LambNoBias)


def prepare(workload: Workload, device: str) -> Callable[[], Side]:
    model, inputs = model_and_inputs(workload)
    inputs = {n: x.astype(np.int32) if x.dtype == np.int64 else x for n, x in inputs.items()}
    output = onnx.load_from_string(model).graph.output[0].name
    shapes = popart.InputShapeInfo()
    for name, x in inputs.items():
        shapes.add(name, popart.TensorInfo(x[: workload.micro_batch]))
    changes = Changes(workload.model()) if workload.optimizer else None

    def start() -> Side:
        options = popart.SessionOptions()
        common = {
            "fnModel": model,
            "dataFlow": popart.DataFlow(
                workload.iterations, {output: popart.AnchorReturnType("Final")}
            ),
            "deviceInfo": popart.DeviceManager().acquireAvailableDevice(1),
            "inputShapeInfo": shapes,
            "userOptions": options,
        }
        if changes is None:
            session = popart.InferenceSession(**common)
        else:
            options.enableGradientAccumulation = True
            options.accumulationFactor = workload.accumulation
            options.accumulationAndReplicationReductionType = popart.ReductionType.Mean
            session = popart.TrainingSession(loss=output, optimizer=_lamb(workload.rate), **common)
        session.prepareDevice()
        session.weightsFromHost()
        anchors = session.initAnchorArrays()
        step = popart.PyStepIO(inputs, anchors)

        def result(_: None) -> Result:
            if changes is None:
                return output_result(anchors[output])
            initializers = onnx.load_from_string(model).graph.initializer
            weights = {w.name: np.empty(w.dims, np.float32) for w in initializers}
            session.weightsToHost()
            session.readWeights(popart.PyWeightsIO(weights))
            return {"change": changes.of_weights(weights)}

        copies = 1 if changes is None else 3  # The weights, and LAMB's two moments.
        return Side(lambda: session.run(step), result, lambda: copies * len(model))

    return start

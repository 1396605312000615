"""The chain of matrix products that the streaming-memory test trains in several ways."""

import functools

import numpy as np
import test_util
import tiedgather_testutils

import popart

_WIDTH = 37  # A prime, so that shards need padding.
check_model = functools.partial(tiedgather_testutils.check_onnx_model, rtol=1e-4, atol=1e-5)


def _location(storage, sharding):
    return popart.TensorLocationSettings(popart.TensorLocation(storage, sharding), 0, 2)


onChipLocation, onChipRtsLocation, offChipLocation, offChipRtsLocation = (
    _location(storage, sharding)
    for storage in (popart.TensorStorage.OnChip, popart.TensorStorage.OffChip)
    for sharding in (popart.ReplicatedTensorSharding.Off, popart.ReplicatedTensorSharding.On)
)


def run_model(
    folder,
    filename,
    *,
    execution_mode,
    num_layers,
    batch_size,
    num_replicas,
    num_iterations,
    enable_accum,
    accum_factor,
    optimizer,
    activation_tensor_location_settings,
    weight_tensor_location_settings,
    optimizer_state_tensor_location_settings,
    accumulator_tensor_location_settings,
):
    pipelined = {"normal": False, "pipelined": True}[execution_mode]
    random = np.random.RandomState(10911)
    builder = popart.Builder()
    data = x = builder.addInputTensor("FLOAT", [batch_size, _WIDTH, _WIDTH])
    for layer in range(num_layers):
        weight = builder.addInitializedInputTensor(random.rand(_WIDTH, _WIDTH).astype(np.float32))
        with builder.virtualGraph(layer if pipelined else 0), builder.pipelineStage(layer):
            x = builder.aiOnnx.matmul([x, weight])
            if layer == num_layers - 1:
                x = builder.aiGraphcore.l1loss([x], 0.1, popart.ReductionType.Sum)
    options = popart.SessionOptions(
        virtualGraphMode=popart.VirtualGraphMode.Manual,
        enablePipelining=pipelined,
        enableReplicatedGraphs=num_replicas > 1,
        replicatedGraphCount=num_replicas,
        enableGradientAccumulation=enable_accum,
        accumulationFactor=accum_factor,
        activationTensorLocationSettings=activation_tensor_location_settings,
        weightTensorLocationSettings=weight_tensor_location_settings,
        optimizerStateTensorLocationSettings=optimizer_state_tensor_location_settings,
        accumulatorTensorLocationSettings=accumulator_tensor_location_settings,
    )
    if pipelined:
        options.autoRecomputation = popart.RecomputationType.Standard
    with test_util.create_test_device(num_replicas * (num_layers if pipelined else 1)) as device:
        session = popart.TrainingSession(
            builder.getModelProto(), popart.DataFlow(1), x, optimizer, device, userOptions=options
        )
        session.prepareDevice()
        session.weightsFromHost()
        for _ in range(num_iterations):
            batch = random.rand(accum_factor, num_replicas, batch_size, _WIDTH, _WIDTH)
            session.run(popart.PyStepIO({data: batch.astype(np.float32)}, {}))
        session.modelToHost(folder / filename)

"""PyTorch's hooks and custom gradients, and PopTorch's own hooks and timings."""

import datetime
import time

import pytest
import torch

import poptorch
from tests.test_poptorch.support import Regression, assert_same_weights, batch, eager_steps, twins


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, gain):
        context.save_for_backward(x)
        context.gain = gain
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return -context.gain * gradient * context.saved_tensors[0].cos(), None


def hook_the_result(layer, inputs, result):
    result.register_hook(lambda gradient: gradient.clamp(min=0))


@pytest.mark.parametrize(
    "install",
    [
        lambda m: m.second.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1),
        lambda m: m.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2, inputs[1])),
        lambda m: m.first.register_forward_hook(lambda _, __, result: result * 3),
        lambda m: m.first.register_forward_hook(lambda _, __, result: Reversed.apply(result, 2)),
        lambda m: m.first.register_forward_hook(hook_the_result),
        lambda m: m.first.weight.register_hook(lambda gradient: gradient * 5),
        lambda m: m.second.register_full_backward_hook(lambda _, grads, __: (grads[0] * -4,)),
    ],
)
def test_hooks_and_custom_gradients_train_as_in_pytorch(install):
    model, reference = twins()
    install(model)
    install(reference)
    trainer = poptorch.trainingModel(model)
    for _ in range(2):
        trainer(*batch())
    eager_steps(reference, steps=2)
    assert_same_weights(model, reference)


def test_compile_hooks_surround_each_capture_until_removed():
    events = []

    def model(x):
        events.append("forward")
        return x + 1

    with (
        poptorch.registerPreCompileHook(lambda: events.append("before")),
        poptorch.registerPostCompileHook(lambda: events.append("after")),
    ):
        compiled = poptorch.inferenceModel(model)
        compiled(torch.ones(1))
        compiled(torch.ones(1))
    poptorch.inferenceModel(model)(torch.ones(1))
    assert events == ["before", "forward", "after", "forward"]


def test_counters_describe_the_last_call():
    trainer = poptorch.trainingModel(Regression(), poptorch.Options().deviceIterations(4))
    assert trainer.getLatency() == (0, 0, 0)
    trainer(*batch())
    before = time.perf_counter()
    trainer(*batch())
    after = time.perf_counter()
    counters = trainer.getPerfCounters()
    assert [list(map(len, times)) for times in counters.values()] == [[4, 4]] * 2 + [[1, 1]] * 2
    moments = [before, *(times[0][0] for times in counters.values()), after]
    assert moments == sorted(moments)
    parts = (trainer.getHostIpuLatency, trainer.getComputeLatency, trainer.getIpuHostLatency)
    assert sum(part()[2] for part in parts) == pytest.approx(trainer.getLatency()[2])
    assert trainer.compilationTime() > datetime.timedelta(0)


def test_channels_appear_in_pytorchs_profiler():
    channel, model = poptorch.profiling.Channel("mine"), Regression()
    channel.instrument(model, "forward")
    with torch.profiler.profile() as profile, channel.tracepoint("step"):
        model(batch()[0])
    assert {"mine.step", "mine.forward"} <= {event.name for event in profile.events()}

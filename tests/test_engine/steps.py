"""Builds a model's Executable or Step for any devices, which need not exist."""

from dataclasses import replace

import torch

import poptorch
from tests.test_engine.oracle import Run
from tremula.runtime.executable import Executable
from tremula.runtime.state import State
from tremula.transforms.driver import build_step
from tremula.transforms.layout import Given


def executable_for(model, devices=None, run=None, **changes):
    run = run or Run(accumulation=8)
    trainer = poptorch.trainingModel(model, run.options(fusion=1), run.optimizer.build(model))
    dtype = next(model.parameters()).dtype
    trainer.compile(*(x.to(dtype) if x.is_floating_point() else x for x in model.data(run.samples)))
    original = trainer._executable
    table = original._coefficients
    plan, state = replace(original.plan, **changes), State(original.read_state())
    executable = Executable(original.program, plan, state, table.hyper, table.loss_scale)
    trainer.destroy()
    return executable, devices or [torch.device("cpu")] * 4


def built(*args, **kwargs):
    executable, devices = executable_for(*args, **kwargs)
    program, plan = executable.program, executable.plan
    return build_step(program, plan, devices, executable._coefficients, Given())

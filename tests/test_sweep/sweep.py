"""PyTorch's OpInfo samples through capture, fusion and a back end, beside eager PyTorch.

    python -m tests.test_sweep.sweep [--backend inductor] [--samples 3] [OPERATOR ...]

Each sample is trained for one step on two fused micro-batches. Its results and gradients must be
eager PyTorch's, unless capture refuses it with one of the reasons in ``REFUSALS``.
"""

import argparse
import copy
import itertools
import random
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import poptorch
from tremula.runtime.trial import Trial

with mock.patch("torch.backends.disable_global_flags"):  # It would freeze them for every test.
    from torch.testing._internal.common_methods_invocations import op_db

LANES = 2
REFUSALS = re.compile(
    "depends on tensor values|reads a tensor's value|no static shape|must be specified"
    "|The random operator .* is not supported|cannot be captured"
)
UNINITIALISED = re.compile("empty")
OPERATORS = {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}


def _strided_assignment(x, src, size, stride, storage_offset=None):
    x = x.clone()
    x.as_strided(size, stride, storage_offset).copy_(src)
    return x


ORACLES = {"as_strided_scatter": _strided_assignment}
"""For the operators whose gradient in eager PyTorch fails ``gradcheck``."""


@dataclass
class Case:
    name: str
    structure: pytree.TreeSpec
    lanes: list[list]
    """For each micro-batch, the leaves of the arguments."""
    shared: set[int]
    """The tensors that are weights or buffers, and so the same in both micro-batches."""
    repeatable: bool = True

    def __str__(self):
        leaves = (
            f"{'shared ' * (i in self.shared)}{str(x.dtype)[6:]}{list(x.shape)}"
            if torch.is_tensor(x)
            else x
            for i, x in enumerate(self.lanes[0])
        )
        return f"{self.name} {pytree.tree_unflatten(list(leaves), self.structure)}"[:250]


class Sample(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.name, self.structure, self.shared = case.name, case.structure, case.shared
        self.leaves = [None if torch.is_tensor(x) else x for x in case.lanes[0]]
        self.tensors = [i for i, x in enumerate(case.lanes[0]) if torch.is_tensor(x)]
        for i in self.tensors:
            x = case.lanes[0][i]
            own = x.detach().clone() if i in case.shared else x.new_zeros(x.shape)
            if x.requires_grad:
                self.register_parameter(f"x{i}", nn.Parameter(own))
            else:
                self.register_buffer(f"x{i}", own)

    def forward(self, inputs):
        leaves = list(self.leaves)
        for i in self.tensors:
            own = getattr(self, f"x{i}")
            if i in self.shared:
                leaves[i] = own
            else:
                leaves[i] = next(inputs)[0] - own if own.requires_grad else next(inputs)[0].clone()
        first, args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        function = OPERATORS[self.name]
        function = ORACLES.get(self.name, function) if not poptorch.isRunningOnIpu() else function
        results = pytree.tree_leaves(function(first, *args, **kwargs))
        results = [y.resolve_conj() for y in results if torch.is_tensor(y)]
        return [part for y in results for part in ((y.real, y.imag) if y.is_complex() else (y,))]


class Model(nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.samples = nn.ModuleList(map(Sample, cases))
        self.anchor = nn.Parameter(torch.ones(1))

    def forward(self, x, *inputs):
        inputs, outputs, loss = iter(inputs), [], (x * self.anchor).sum()
        for sample in self.samples:
            results = sample(inputs)
            outputs.append([x, *(y[None] for y in results)])
            for y in filter(torch.is_floating_point, results):
                loss = loss + (y * (torch.arange(y.numel()).view(y.shape) % 7 - 2.5)).sum()
        return outputs, poptorch.identity_loss(loss, "none")


def inputs_of(cases):
    return [torch.ones(LANES)] + [
        torch.stack([lane[i].detach() for lane in case.lanes])
        for case in cases
        for i, x in enumerate(case.lanes[0])
        if torch.is_tensor(x) and i not in case.shared
    ]


def train_eagerly(model, inputs):
    outputs = []
    for lane in range(LANES):
        results, loss = model(*(x[lane : lane + 1] for x in inputs))
        outputs.append(pytree.tree_map(lambda y: y.detach().clone(), results))
        (loss / LANES).backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    return pytree.tree_map(lambda *lanes: torch.cat(lanes), *outputs)


class NoticeRandom(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen |= torch.Tag.nondeterministic_seeded in op.tags and "attention" not in str(op)
        return op(*args, **(kwargs or {}))


def _alike(a, b):
    if torch.is_tensor(a) and torch.is_tensor(b):
        return (a.shape, a.dtype) == (b.shape, b.dtype)
    return repr(a) == repr(b)


def cases_of(name, dtype, count, seed):
    """Up to ``count`` samples that eager PyTorch can train, each drawn once for each lane."""
    op, chance, draws = OPERATORS[name], random.Random(f"{name} {seed}"), []
    if dtype not in op.supported_dtypes("cpu"):
        return []
    trains = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    for lane in range(LANES):
        torch.manual_seed(seed * LANES + lane)
        samples = op.sample_inputs("cpu", dtype, trains and dtype.is_floating_point, set_seed=False)
        draws.append([pytree.tree_flatten((s.input, s.args, s.kwargs)) for s in samples])
    cases, pairs = [], list(zip(*draws, strict=False))
    for (first, structure), (second, _) in chance.sample(pairs, len(pairs)):
        tensors = [i for i, x in enumerate(first) if torch.is_tensor(x)]
        if any(first[i].layout != torch.strided for i in tensors):
            continue
        alike = len(first) == len(second) and all(map(_alike, first, second))
        shared = {i for i in tensors if chance.random() < 0.3}
        case = Case(name, structure, [first, second if alike else first], shared)
        try:
            train_eagerly(Model([case]), inputs_of([case]))
            with NoticeRandom() as notice:
                Model([case])(*inputs_of([case]))
        except Exception:
            continue
        case.repeatable = not notice.seen and not UNINITIALISED.search(name)
        cases.append(case)
        if len(cases) == count:
            break
    return cases


def _difference(case, actual, expected):
    close = {"rtol": 1e-3, "atol": 1e-3, "equal_nan": True, "check_dtype": False}
    if not case.repeatable:
        actual, expected = (pytree.tree_map(torch.zeros_like, x) for x in (actual, expected))
    try:
        torch.testing.assert_close(actual, expected, **close)
    except AssertionError as error:
        return "wrong", str(error)
    return "right", ""


def outcomes(cases, backend):
    """For each case: right, refused, wrong or error, and why. The cases form one model."""
    model, inputs = Model(cases), inputs_of(cases)
    eager = copy.deepcopy(model)
    expected = train_eagerly(eager, inputs)
    options = poptorch.Options().outputMode(poptorch.OutputMode.All)
    options.Training.gradientAccumulation(LANES)
    options.Tremula.backend(backend)
    trainer = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=1.0))
    try:
        # Without its trial, compiled code shows which of the cases it gets wrong.
        with warnings.catch_warnings(), mock.patch.object(Trial, "fault", return_value=None):
            warnings.filterwarnings("error", "Compil|The kernel row|Inductor")
            actual, _ = trainer(*inputs)
    except Exception as error:
        if half := len(cases) // 2:
            return outcomes(cases[:half], backend) + outcomes(cases[half:], backend)
        refused = isinstance(error, poptorch.Error) and REFUSALS.search(str(error))
        return [("refused" if refused else "error", f"{type(error).__name__}: {error}")]
    sides = [
        [{"results": y, "state": dict(s.state_dict())} for y, s in zip(ys, m.samples, strict=True)]
        for ys, m in ((actual, model), (expected, eager))
    ]
    trainer.destroy()
    return list(map(_difference, cases, *sides))


def sweep(names, backend="direct", dtype=torch.float32, samples=3, seed=0, batch=40):
    """Each case with its outcome. Inductor takes those that are right on the direct back end."""

    def directly():
        for name in names:
            if cases := cases_of(name, dtype, samples, seed):
                yield from zip(cases, outcomes(cases, "direct"), strict=True)

    if backend == "direct":
        yield from directly()
        return
    right = (case for case, (outcome, _) in directly() if outcome == "right")
    while cases := list(itertools.islice(right, batch)):
        yield from zip(cases, outcomes(cases, backend), strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("operators", nargs="*", help="default: all")
    parser.add_argument("--backend", choices=["direct", "inductor"], default="direct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int, default=3, help="of each operator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part", default="1/1", help="such as 2/8, to share the work out")
    args = parser.parse_args()
    part, parts = map(int, args.part.split("/"))
    names, counts = (args.operators or list(OPERATORS))[part - 1 :: parts], Counter()
    warnings.simplefilter("ignore")
    dtype = getattr(torch, args.dtype)
    for case, (outcome, why) in sweep(names, args.backend, dtype, args.samples, args.seed):
        counts[outcome] += 1
        if outcome != "right":
            print(f"{outcome}: {case}\n    {' '.join(why.split())[:300]}", flush=True)
    print(dict(counts))
    return bool(counts["wrong"] or counts["error"])


if __name__ == "__main__":
    sys.exit(main())

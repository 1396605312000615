"""Replicas in several processes, each of which has a batch of its own."""

import itertools
import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tremula._compile.job import Job
from tremula._compile.settings import Settings
from tremula._compile.update import Update
from tremula.plan import Plan
from tremula.runtime import process_group
from tremula.runtime.agreement import Agreement
from tremula.runtime.state import State


class Processes:
    def __init__(self, settings: Settings) -> None:
        """All start from the first process's weights."""
        index, self._count = settings.place
        self._agreement = Agreement(Plan(processes=self._count, process_index=index))
        self._calls = 0
        self._shards: tuple[State, Update] | None = None
        assert settings.optimizer is not None
        for group in settings.optimizer.param_groups:
            for weight in group["params"]:
                x, route = process_group.route(weight.detach().contiguous())
                dist.broadcast(x, 0, route)
                weight.detach().copy_(x)
        if settings.shard:
            settings.optimizer.register_state_dict_pre_hook(lambda _: self.gather())

    def agree_on(self, job: Job | None) -> bool:
        """Executables run together only if they always have. Otherwise all take the plain loop."""
        self._calls += 1
        age = form = 0
        if job is not None:
            age = job.first_call or self._calls
            program, plan = job.executable.program, job.executable.plan
            weights = [(name, program.state[name]) for name in program.trainable]
            form = zlib.crc32(repr((weights, plan.iterations)).encode())
        oldest, newest, *forms = self._agreement.maximum([-age, age, -form, form])
        if job is None or oldest + newest or sum(forms):
            return False
        job.first_call = age
        return True

    def any(self, condition: bool) -> bool:
        return not self._agreement.all(not condition)

    def mean(self, loss: Tensor) -> Tensor:
        return _summed(loss / self._count)

    def sum_gradients(self, weights: Sequence[Tensor]) -> None:
        anywhere = self._agreement.maximum([x.grad is not None for x in weights])
        for x in itertools.compress(weights, anywhere):
            x.grad = _summed(torch.zeros_like(x) if x.grad is None else x.grad)

    def holds_shards(self) -> bool:
        return self._shards is not None

    def shard(self, job: Job, update: Update) -> None:
        """Leave in ``optimizer.state`` only this process's share, in which the job works."""
        state = job.executable.state
        if not update.sharded or self._shards == (state, update):
            return
        self.gather()
        update.look()
        whole = {key.name: x for key, x in update.state.tensors.items()}
        job.executable.write_optimizer_state(whole)
        for key, home in update.homes.items():
            home[key.name[1]] = state.tensors[key]
        update.look()
        self._shards = state, update

    def gather(self) -> None:
        """Make ``optimizer.state`` whole."""
        if self._shards is None:
            return
        (state, update), self._shards = self._shards, None
        for key, home in update.homes.items():
            whole, shard = state.read(key), update.state.tensors[key]
            device = shard.device
            if home.get(key.name[1]) is shard:
                home[key.name[1]] = whole.to(device)


def _summed(own: Tensor) -> Tensor:
    x, route = process_group.route(own)
    dist.all_reduce(x, group=route)
    return x.to(own.device)

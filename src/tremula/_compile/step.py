"""The compiled training step. It runs whole if it can, and otherwise as the plain loop."""

import inspect
import weakref
from typing import Any

import torch
from torch import Tensor

from tremula._compile.batch import Batch, detached, join
from tremula._compile.function import Function
from tremula._compile.processes import Processes
from tremula._compile.recordings import Entry
from tremula._compile.settings import Settings
from tremula._compile.traced_update import TracedUpdate
from tremula._compile.update import Members, Update
from tremula._torch.eager import has_plain_step, have_gradient_hooks, note_step
from tremula.capture import is_assumption, is_capturing
from tremula.errors import CaptureError, InputError, user_source

_NOT_RUN = object()


class Step(Function):
    grad_norm: Tensor | None = None
    """With ``clip_norm``: the norm of the last step's gradients, before clipping."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        assert settings.optimizer is not None
        self._optimizer, self._members = settings.optimizer, Members(settings.optimizer)
        self._count = settings.accumulation * settings.local_replicas
        self._processes = Processes(settings) if settings.place[1] > 1 else None
        self._updates: weakref.WeakValueDictionary[Any, Update] = weakref.WeakValueDictionary()
        self._traced = TracedUpdate(settings)
        closure = inspect.signature(self._optimizer.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            raise CaptureError("The function takes a training step of its own.", user_source())
        if not torch.is_grad_enabled():
            raise RuntimeError(
                "A training step cannot run without gradients. To evaluate, call "
                "tremula.compile(loss_fn), without the optimiser."
            )
        members, steps = self._members, self._settings.iterations
        members.look()
        members.drop_gradients()
        self._trains = members.ids
        batch = Batch(args, kwargs, members.ids)
        if (result := self._whole(batch, steps)) is not _NOT_RUN:
            return result
        if steps == 1:
            return self._plain_loop(batch)
        results = []
        for part in batch.split(batch.fitting(steps)):
            result = self._whole(part, 1)
            results.append(self._plain_loop(part) if result is _NOT_RUN else result)
        return join(results, training=True)

    def _may_join(self, divisor: int | None) -> bool:
        """A weight's hooks must see each micro-batch's gradient."""
        return not have_gradient_hooks(self._members.parameters)

    def _whole(self, batch: Batch, steps: int) -> Any:
        """Take the steps in one call of the engine."""
        processes = self._processes
        ready = self._prepare(batch, steps)
        if processes is not None and not processes.agree_on(ready and ready[2]):
            return _NOT_RUN
        if ready is None:
            return _NOT_RUN
        entry, values, job = ready
        if processes is not None:
            processes.shard(job, entry.update)
        try:
            outputs = job.run(entry.recording, batch.leaves.tensors, entry.update)
        except InputError as error:
            unusual = is_assumption(entry.recording.program, error)
            if processes.any(unusual) if processes else unusual:
                return _NOT_RUN
            raise
        note_step(self._optimizer)
        if self._settings.clip_norm:
            self.grad_norm = outputs[-1]
        return entry.recording.finish(outputs, values)

    def _prepare(self, batch: Batch, steps: int) -> Any:
        count = self._count if steps > 1 else batch.fitting(self._count)
        total = count * steps
        if total > 1 and (batch.rows() % total or not batch.rows()):
            return None
        if not has_plain_step(self._optimizer) or not self._may_join(None):
            return None
        found = self._recordings.find(batch, total, count * self._settings.place[1], self._trains)
        if isinstance(found, CaptureError):
            return None
        entry, values = found
        if (entry.recording.carries and total > 1) or not self._has_update(entry):
            return None
        job = self._job(entry, batch, count, steps, entry.update)
        return None if isinstance(job, CaptureError) else (entry, values, job)

    def _has_update(self, entry: Entry) -> bool:
        if entry.update is not None and entry.update.is_valid():
            return True
        weights = entry.recording.trainable
        key = tuple((name, id(x), x.dtype, x.stride()) for name, x in weights.items())
        update = self._updates.get(key)
        if update is None or not update.is_valid():
            if self._processes is not None and self._processes.holds_shards():
                return False  # They are gathered first, by all processes together.
            if (update := Update.of(self._optimizer, weights, self._settings)) is None:
                return False
        entry.update = self._updates[key] = update
        return update.is_valid()

    def _plain_loop(self, batch: Batch) -> Any:
        results = []

        def closure() -> Any:
            results.append(self._backward(batch))
            loss = self._settings.loss_of(results[-1])
            return loss if self._processes is None else self._processes.mean(loss)

        if self._processes is not None:
            self._processes.gather()
        try:
            if self._needs_closure:
                self._optimizer.step(closure)
            else:
                results.append(self._backward(batch))
                self._traced.take(self._members.parameters)
        finally:
            self._members.drop_gradients()
        return results[0]

    def _backward(self, batch: Batch) -> Any:
        settings, parameters = self._settings, self._members.parameters
        count, results = batch.fitting(self._count), []
        divisor = count * settings.place[1]
        self._optimizer.zero_grad()
        for result, size in self._parts(batch, count, divisor):
            loss = settings.loss_of(result)
            (loss if size == divisor else loss / (divisor / size)).backward()
            results.append(detached(result))
        if self._processes is not None:
            self._processes.sum_gradients(parameters)
        if settings.clip_norm:
            self.grad_norm = torch.nn.utils.clip_grad_norm_(parameters, settings.clip_norm)
        return join(results, training=True)

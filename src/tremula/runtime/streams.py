"""The tensors that exist for one call: its inputs, its outputs, and its seeds."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tremula.errors import InputError
from tremula.graph import Key
from tremula.ops.random_bits import MASK, derive, mix
from tremula.plan import Keep
from tremula.program import RANDOM
from tremula.runtime.runner import rounds_and_chunks
from tremula.transforms.coefficients import PER_STEP, Coefficients
from tremula.transforms.driver import Step
from tremula.transforms.layout import CHUNK_ROUNDING, PROGRESS, UPDATE_ROUNDING, Life


def _seeds(seed: int, stream: int, first: int, count: int) -> np.ndarray:
    """A key for each of ``count`` counters."""
    counters = np.arange(first, first + count, dtype=np.int64)
    key = derive(derive(mix(seed & MASK), seed >> 32 & MASK), stream)
    return mix(mix(key ^ (counters >> 32)) ^ mix(counters & MASK))


class Streams:
    def __init__(self, step: Step) -> None:
        self._layout = layout = step.layout
        self._plan, self._program = layout.plan, layout.program
        self._rounds, self._chunks = rounds_and_chunks(step)
        self._used = {key for routine in step.routines for key in routine.arguments}
        self._inputs = [Key("input", index) for index in range(len(self._program.inputs))]
        self._outputs = [Key("output", index) for index in range(len(self._program.outputs))]
        rows = {Life.CHUNK: (self._rounds * self._chunks,), Life.UPDATE: (self._rounds,)}
        self._shapes = {
            key: torch.Size((*rows.get(slot.life, ()), *slot.spec.shape))
            for key, slot in layout.slots.items()
        }

    def inputs(self, inputs: Sequence[Tensor]) -> dict[Key, Tensor]:
        if len(inputs) != len(self._inputs):
            raise InputError(f"Expected {len(self._inputs)} input tensors, not {len(inputs)}.")
        tensors = {}
        for key, x in zip(self._inputs, inputs, strict=True):
            slot, shape = self._layout.slots[key], self._shapes[key]
            if x.numel() != shape.numel():
                raise InputError(
                    f"Input {key.name} has {x.numel()} elements, but one call takes "
                    f"{shape.numel()}: {shape[:3].numel()} micro-batches of shape {[*shape[3:]]}."
                )
            # A call that fails must leave the caller's data alone, so changes go to a copy.
            x = x.to(slot.device, slot.spec.dtype, copy=key in self._program.graph.outputs)
            tensors[key] = x.contiguous().view(shape)
        return tensors

    def empty_outputs(self) -> dict[Key, Tensor]:
        tensors = {}
        for key in self._outputs:
            slot = self._layout.slots[key]
            summed = self._layout.output_mode(key.name).keep is Keep.SUM
            make = torch.zeros if summed or key not in self._used else torch.empty
            tensors[key] = make(self._shapes[key], dtype=slot.spec.dtype, device=slot.device)
        return tensors

    def scalars(
        self, seed: int, shared_seed: int, counter: int, step: int, table: Coefficients | None
    ) -> dict[Key, Tensor]:
        """``counter`` counts the micro-batches before this call, and ``step`` the updates."""
        arrays, plan, used = {}, self._plan, self._used
        if RANDOM in used:  # A micro-batch's key does not depend on how it is fused.
            ids = self._layout.lanes.replica_ids
            keys = [_seeds(seed, 2 + replica, counter, plan.micro_batches) for replica in ids]
            arrays[RANDOM] = np.stack(keys, axis=1)
        if CHUNK_ROUNDING in used:
            every = self._layout.lanes.width
            arrays[CHUNK_ROUNDING] = _seeds(shared_seed, 0, counter, plan.micro_batches)[::every]
        if UPDATE_ROUNDING in used:
            every = plan.accumulation
            arrays[UPDATE_ROUNDING] = _seeds(shared_seed, 1, counter, plan.micro_batches)[::every]
        if PROGRESS in used:
            shares = 1 / np.arange(1, self._chunks + 1, dtype=np.float32)
            arrays[PROGRESS] = np.tile(shares, self._rounds)
        if PER_STEP in used and table is not None:
            arrays[PER_STEP] = table.per_step(step + 1, self._rounds)
        return {
            key: torch.from_numpy(np.ascontiguousarray(array))
            .view(self._shapes[key])
            .to(self._layout.slots[key].device)
            for key, array in arrays.items()
        }

    def results(self, call: dict[Key, Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, on the host. Also passes changes to inputs back to the caller."""
        for key, x in zip(self._inputs, inputs, strict=True):
            if key in self._program.graph.outputs:
                x.detach().copy_(call[key].view(x.shape))
        results, plan = [], self._plan
        for key, spec in zip(self._outputs, self._program.outputs, strict=True):
            x, mode = call[key], self._layout.output_mode(key.name)
            if mode.keep is Keep.ALL:
                x = x.view(plan.iterations, plan.accumulation, plan.replicas, *spec.shape)
                if mode.period > 1:
                    x = x[mode.period - 1 :: mode.period].contiguous()
            results.append(x.to("cpu", spec.dtype))
        return results

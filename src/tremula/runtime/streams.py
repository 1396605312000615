"""The tensors that exist for one call: its inputs, its outputs, and its seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tremula.errors import InputError
from tremula.graph import Key
from tremula.ops.random_bits import MASK, derive, mix, rounding_keys
from tremula.plan import Keep
from tremula.program import RANDOM
from tremula.transforms.coefficients import PER_STEP, Coefficients
from tremula.transforms.layout import CHUNK_ROUNDING, GRADIENT_NORM, PROGRESS, UPDATE_ROUNDING, Life
from tremula.transforms.schedule import refs_in
from tremula.transforms.step import Step

_CPU = torch.device("cpu")


def _seeds(seed: int, stream: int, first: int, count: int) -> np.ndarray:
    """A key for each of ``count`` counters."""
    counters = np.arange(first, first + count, dtype=np.int64)
    key = derive(derive(mix(seed & MASK), seed >> 32 & MASK), stream)
    return mix(mix(key ^ (counters >> 32)) ^ mix(counters & MASK))


class _Stream(NamedTuple):
    """What a call needs to know of a slot, worked out once: small models feel each lookup."""

    key: Key
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Streams:
    def __init__(self, step: Step, to_host: bool) -> None:
        self._layout = layout = step.layout
        self._plan, program = layout.plan, layout.program
        self._rounds, self._chunks = step.rounds_and_chunks
        used = {ref.key for ref in refs_in(step.schedule.body)}
        rows = {Life.CHUNK: (self._rounds * self._chunks,), Life.UPDATE: (self._rounds,)}

        def stream(key: Key) -> _Stream:
            slot = layout.slots[key]
            shape = torch.Size((*rows.get(slot.life, ()), *slot.spec.shape))
            return _Stream(key, shape, slot.spec.dtype, slot.device)

        keys = [Key("input", index) for index in range(len(program.inputs))]
        self._inputs = [(stream(key), key in program.graph.outputs) for key in keys]
        self._changed = [key for key in keys if key in program.graph.outputs]
        self._outputs, self._results = [], []
        grid = (self._plan.iterations, self._plan.accumulation, self._plan.replicas)
        for index, spec in enumerate(program.outputs):
            output, mode = stream(Key("output", index)), self._plan.output_mode(index)
            zeroed = mode.keep is Keep.SUM or output.key not in used
            self._outputs.append((output, torch.zeros if zeroed else torch.empty))
            shape = (*grid, *spec.shape) if mode.keep is Keep.ALL else None
            form = (_CPU if to_host else output.device, spec.dtype)
            moves = form != (output.device, output.dtype)
            self._results.append((output.key, shape, mode.period, form if moves else None))
        extras = (GRADIENT_NORM, *(Key("gradient", name) for name in program.trainable))
        self._extras = {key: layout.slots[key] for key in extras if key in layout.slots}
        scalars = (RANDOM, CHUNK_ROUNDING, UPDATE_ROUNDING, PROGRESS, PER_STEP)
        self._scalars = {key: stream(key) for key in scalars if key in used}

    def inputs(self, inputs: Sequence[Tensor], leave: bool) -> dict[Key, Tensor]:
        """With ``leave``, those that the model only reads stay on the device that they are on."""
        if len(inputs) != len(self._inputs):
            raise InputError(f"Expected {len(self._inputs)} input tensors, not {len(inputs)}.")
        tensors = {}
        for ((key, shape, dtype, device), changed), x in zip(self._inputs, inputs, strict=True):
            if x.numel() != shape.numel():
                raise InputError(
                    f"Input {key.name} has {x.numel()} elements, but one call takes "
                    f"{shape.numel()}: {shape[:3].numel()} micro-batches of shape {[*shape[3:]]}."
                )
            # A call that fails must leave the caller's data alone, so changes go to a copy.
            if changed or not (leave or x.device == device):
                x = x.to(device, dtype, copy=True)
            elif x.dtype != dtype or x.is_conj() or x.is_neg():
                x = x.to(dtype).resolve_conj().resolve_neg()
            tensors[key] = x.contiguous().view(*shape)
        return tensors

    def add_outputs(self, call: dict[Key, Tensor]) -> None:
        for (key, shape, dtype, device), make in self._outputs:
            call[key] = make(*shape, dtype=dtype, device=device)
        for key, slot in self._extras.items():
            call[key] = slot.spec.empty(slot.device)

    def scalars(
        self, seed: int, shared_seed: int, counter: int, step: int, table: Coefficients | None
    ) -> dict[Key, Tensor]:
        """``counter`` counts the micro-batches before this call, and ``step`` the updates."""
        arrays, plan, used = {}, self._plan, self._scalars
        if not used:
            return {}
        if RANDOM in used:  # A micro-batch's key does not depend on how it is fused.
            ids = self._layout.lanes.replica_ids
            keys = [_seeds(seed, 2 + replica, counter, plan.micro_batches) for replica in ids]
            arrays[RANDOM] = np.stack(keys, axis=1)
        if CHUNK_ROUNDING in used:
            every = self._layout.lanes.width
            seeds = _seeds(shared_seed, 0, counter, plan.micro_batches)
            arrays[CHUNK_ROUNDING] = rounding_keys(seeds[::every])
        if UPDATE_ROUNDING in used:
            every = plan.accumulation
            seeds = _seeds(shared_seed, 1, counter, plan.micro_batches)
            arrays[UPDATE_ROUNDING] = rounding_keys(seeds[::every])
        if PROGRESS in used:
            shares = 1 / np.arange(1, self._chunks + 1, dtype=np.float32)
            arrays[PROGRESS] = np.tile(shares, self._rounds)
        if PER_STEP in used and table is not None:
            arrays[PER_STEP] = table.per_step(step + 1, self._rounds)
        return {
            key: torch.from_numpy(np.ascontiguousarray(array))
            .view(used[key].shape)
            .to(used[key].device)
            for key, array in arrays.items()
        }

    def results(self, call: dict[Key, Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, then any gradient norm and gradients. Changed inputs go back too."""
        for key in self._changed:
            x = inputs[key.name]
            x.detach().copy_(call[key].view(x.shape))
        results = []
        for key, shape, period, form in self._results:
            x = call[key]
            if shape is not None:
                x = x.view(*shape)
                if period > 1:
                    x = x[period - 1 :: period].contiguous()
            results.append(x if form is None else x.to(*form))
        return results + [call[key] for key in self._extras]

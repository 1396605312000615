"""From an Ir to a Program. Its state is the variables, and what runs leave in remote buffers."""

import functools
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from popart._internal import variables
from popart._internal.foresight import EFFECTS
from popart._internal.ir import ExecutionContext, Ir, Op, Tensor
from popart._internal.ir.op import TransferOp, named
from popart._internal.ir.tensor import RemoteBuffer
from popart._internal.ordering import check_order
from popart._internal.replay import TOKEN, Replay
from popart._internal.tables import Table
from popart._internal.types import spec_of
from popart._internal.walk import Cell
from tremula._torch.functional import functionalize
from tremula._torch.tracing import Tracer
from tremula.graph import Graph, Key, Spec, ancestors
from tremula.ops.random_bits import MASK, derive, round_stochastically
from tremula.plan import Grouping
from tremula.program import Program

_MOST_ENTRIES = 256
"""A longer buffer without variables is stored as one tensor."""
_RUNS = Key("state", "runs so far")


@dataclass(frozen=True)
class Lowered:
    program: Program
    inputs: list[Tensor]
    outputs: list[Tensor]
    uploads: Mapping[str, Tensor]
    """The variable that each state tensor starts from."""
    downloads: Mapping[Tensor, str]
    """Where each variable that a run changes comes back from."""
    remote: list[str]


def lower(ir: Ir, replicas: int) -> Lowered:
    """``replicas`` counts those of all processes."""
    if ir.options.enableInplaceAmbiguityChecking:
        for built in ir.getMainGraph().reachable():
            check_order(built)
    tracer, inputs, outputs = Tracer(), ir.streams(stores=False), ir.streams(stores=True)
    with tracer.active(gradients=False):
        trace = _Trace(ir, tracer, inputs, outputs)
        results = trace.run()
    raw = functionalize(tracer.finish(results, prune=False))
    graph = _without_scratch(raw, trace.homes.values())

    names = dict.fromkeys(k.name for k in (*graph.inputs, *graph.outputs) if k.kind == "state")
    written = {key.name for key in graph.outputs if key.kind == "state"}
    uploads = {name: trace.origins[name] for name in names if name in trace.origins}
    groups = {
        name: Grouping() if name in written else variables.grouping(variable)
        for name, variable in uploads.items()
    }
    specs = {key: replace(Spec.of(x), strides=None) for key, x in (tracer.inputs | results).items()}
    program = Program(
        graph,
        tuple(specs[Key("input", index)] for index in range(len(inputs))),
        tuple(specs[key] for key in results if key.kind == "output"),
        {name: specs[Key("state", name)] for name in names},
        groups={name: own for name, own in groups.items() if own and replicas > 1},
        replicas=replicas,
        host_functions=tuple(tracer.keep_alive),
    )
    downloads = {variable: name for variable, name in trace.homes.items() if name in written}
    remote = [name for name in names if name.startswith("remote buffer ")]
    return Lowered(program, inputs, outputs, uploads, downloads, remote)


def _entry_name(buffer: RemoteBuffer, offset: int | None) -> str:
    return f"remote buffer {buffer.id}" + ("" if offset is None else f", entry {offset}")


class _Trace:
    def __init__(self, ir: Ir, tracer: Tracer, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self._ir, self._tracer, self._outputs = ir, tracer, outputs
        self.homes = {v: v.id for v in ir.variables() if v.storage.buffer is None}
        self._resident = list(self.homes)
        for buffer in ir.buffers:
            self.homes |= {v: _entry_name(buffer, at) for at, v in buffer.variables.items()}
        self.origins = {name: variable for variable, name in self.homes.items()}

        count = ir.host_transfers
        self._tables: dict[Hashable, Table] = {b: self._buffer(b) for b in ir.buffers}
        self._tables[EFFECTS] = Table(1, TOKEN, torch.zeros(1, dtype=TOKEN.dtype))
        for index, stream in enumerate((*inputs, *outputs)):
            spec = spec_of(stream.info)
            whole = Spec((count, *spec.shape), spec.dtype)
            if index < len(inputs):
                base = tracer.input(Key("input", index), whole)
            else:
                base = torch.zeros(whole.shape, dtype=whole.dtype)
            self._tables[stream] = Table(count, spec, base, cursor=0)

    def run(self) -> dict[Key, torch.Tensor]:
        options, ops = self._ir.options, []
        for op in self._ir.getMainGraph().getOpSchedule():
            if op.settings.executionContext is ExecutionContext.Normal:
                ops.append(op)
            elif not isinstance(op, named("Init")):
                self._moves_with_weights(op)
        starts = {t: self._state(t.id, spec_of(t.info)) for t in self._resident}
        cells = {tensor: Cell(x) for tensor, x in starts.items()}
        bases = {buffer: self._tables[buffer].base for buffer in self._ir.buffers}
        replay = Replay(self._tracer, self._tables, options.throwIfLog2ScaleTensorNotInRange)
        replay.run(ops, cells)

        state = {t.id: new for t, x in starts.items() if (new := cells[t].read()) is not x}
        for buffer, base in bases.items():
            table = replay.tables[buffer]
            changed = sorted(table.rows) if table.base is base else range(table.size)
            if isinstance(base, torch.Tensor):
                state |= {_entry_name(buffer, None): table.whole()} if changed else {}
            else:
                state |= {_entry_name(buffer, at): table.entry(at) for at in changed}
        results = {Key("state", name): x for name, x in state.items()}
        if options.enableStochasticRounding:
            results |= self._rounded(results)
        streamed = [replay.tables[stream].whole() for stream in self._outputs]
        streamed += [replay.tables[EFFECTS].entry(0)] if self._tracer.keep_alive else []
        results |= {Key("output", index): x for index, x in enumerate(streamed)}
        return results | replay.assumptions

    def _state(self, name: str, spec: Spec) -> torch.Tensor:
        return self._tracer.input(Key("state", name), spec)

    def _entry(self, buffer: RemoteBuffer, offset: int) -> torch.Tensor:
        return self._state(_entry_name(buffer, offset), spec_of(buffer.info))

    def _buffer(self, buffer: RemoteBuffer) -> Table:
        spec = spec_of(buffer.info)
        for offset, variable in buffer.variables.items():
            variables.check_entry(variable, buffer, offset)
        if buffer.variables or buffer.entries <= _MOST_ENTRIES:
            return Table(buffer.entries, spec, functools.partial(self._entry, buffer))
        whole = Spec((buffer.entries, *spec.shape), spec.dtype)
        return Table(buffer.entries, spec, self._state(_entry_name(buffer, None), whole))

    def _moves_with_weights(self, op: Op) -> None:
        """A tensor that is loaded as the weights are uploaded stays on the device between runs."""
        stores = op.settings.executionContext is ExecutionContext.WeightsToHostFragment
        if (
            isinstance(op, TransferOp)
            and isinstance(op.table, RemoteBuffer)
            and op.stores == stores
        ):
            offset, tensor = op.inputs[1], op.inputs[0] if stores else op.outputs[0]
            variable = (
                op.table.variables.get(offset.data.item()) if offset.kind == "Const" else None
            )
            if variable is not None and not stores:
                self._resident.append(tensor)
                self.origins[tensor.id] = variable
                return
            if variable is not None and tensor in self._resident:
                self.homes[variable] = tensor.id
                return
        raise op.refusal(
            f"{op.opType()} cannot run while weights are transferred. Only loading a remote "
            "variable at a constant offset can, and storing it back."
        )

    def _rounded(self, results: Mapping[Key, torch.Tensor]) -> dict[Key, torch.Tensor]:
        """All replicas draw the same noise, so that equal weights stay equal."""
        stored = {key: x for key, x in results.items() if key.name in self.origins}
        halves = {key: x for key, x in stored.items() if x.dtype == torch.float16}
        if not halves:
            return {}
        runs = self._state(_RUNS.name, Spec((), torch.int64)) + 1
        seed = (torch.stack([derive(runs & MASK, n) for n in range(2)]) - 2**31).int()
        streams = (int(derive(number, 2)) for number in range(len(halves)))
        rounded = {
            k: round_stochastically(x.float(), seed, next(streams)) for k, x in halves.items()
        }
        return rounded | {_RUNS: runs}


def _without_scratch(graph: Graph, kept: Iterable[str]) -> Graph:
    """State that no run reads before it writes it, and that is no variable's, need not be kept."""
    names = set(kept)
    live = {k: n for k, n in graph.outputs.items() if k.kind != "state" or k.name in names}
    while True:
        needed = ancestors(live.values())
        read = {k: n for k, n in graph.outputs.items() if graph.inputs.get(k) in needed}
        if read.keys() <= live.keys():
            return graph.extract({key: n for key, n in graph.outputs.items() if key in live})
        live |= read

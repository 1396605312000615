"""Pass: a program for the interpreter, and the operator that runs one."""

import functools
import json
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tremula.kernels.library import Library, kernel_operator

LIBRARY = Library("elementwise.cpp")


class Block(NamedTuple):
    """A tensor whose elements fill its memory."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: str

    def is_layout_of(self, x: Tensor) -> bool:
        axes = zip(self.shape, self.strides, x.stride(), strict=True)
        return all(size == 1 or ours == theirs for size, ours, theirs in axes)

    def empty(self, like: Tensor) -> Tensor:
        return like.new_empty_strided(self.shape, self.strides, dtype=getattr(torch, self.dtype))


class Pass(NamedTuple):
    inputs: Sequence[Block]
    outputs: Sequence[Block]
    program: Sequence[int]
    reusable: Sequence[tuple[int, int]]
    """Pairs of an output and an input whose memory it could take."""

    def text(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @staticmethod
    @functools.lru_cache(1024)
    def of(text: str) -> "Pass":
        inputs, outputs, program, reusable = json.loads(text)
        blocks = (
            [Block(tuple(shape), tuple(strides), dtype) for shape, strides, dtype in each]
            for each in (inputs, outputs)
        )
        return Pass(next(blocks), next(blocks), program, reusable)

    def bind(self, reused: Mapping[int, int]) -> Callable[..., list[Tensor]]:
        """The function from inputs to outputs. ``reused`` names the input that each overwrites."""
        program = struct.pack(f"{len(self.program)}q", *self.program)
        addresses = struct.Struct(f"{len(self.inputs) + len(self.outputs)}P").pack
        strides = [block.strides for block in self.inputs]
        plans = [
            (block, reused.get(at), at in reused and block == self.inputs[reused[at]])
            for at, block in enumerate(self.outputs)
        ]

        def run(*given: Tensor) -> list[Tensor]:
            inputs: Sequence[Tensor] = given
            if list(map(Tensor.stride, given)) != strides:
                inputs = [
                    x if block.is_layout_of(x) else block.empty(x).copy_(x)
                    for x, block in zip(given, self.inputs, strict=True)
                ]
            outputs = [
                block.empty(given[0])
                if home is None
                else inputs[home]
                if same
                else inputs[home].as_strided(block.shape, block.strides)
                for block, home, same in plans
            ]
            LIBRARY.run_pass(program, addresses(*map(Tensor.data_ptr, (*inputs, *outputs))))
            for home in reused.values() if inputs is not given else ():
                if inputs[home] is not given[home]:
                    given[home].copy_(inputs[home])
            return outputs

        return run


@kernel_operator("(Tensor[] inputs, str text) -> Tensor[]")
def fused_pass(inputs: Sequence[Tensor], text: str) -> list[Tensor]:
    """Run the Pass that ``text`` spells."""
    spelt = Pass.of(text)
    if inputs[0].is_meta:
        return [block.empty(inputs[0]) for block in spelt.outputs]
    return spelt.bind({})(*inputs)

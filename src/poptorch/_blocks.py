"""Blocks: named parts of ``forward``, which the execution strategy places on IPUs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from poptorch._errors import create_error, require
from poptorch._logging import logger
from poptorch._options.strategies import _IExecutionStrategy, _IPhasedExecution
from poptorch.enums import AutoStage
from tremula import capture, program


class _Placer:
    """Turns blocks' names into stages and IPUs, for one capture."""

    def __init__(self, strategy: _IExecutionStrategy) -> None:
        self._strategy = strategy
        self._automatic_stages: dict[Any, int] = {}
        self._names: dict[object, str] = {}
        self.next_id = 0
        self.latest = program.Block(0, 0, 0 if isinstance(strategy, _IPhasedExecution) else None)
        self.ended = False

    def new_name(self) -> str:
        self.next_id += 1
        return str(self.next_id - 1)

    def name_of(self, owner: object) -> str:
        """An unnamed layer that runs twice is the same block both times."""
        if owner not in self._names:
            self._names[owner] = self.new_name()
        return self._names[owner]

    def begin(self, name: Any, ipu: int | None) -> None:
        block = self._place(name, ipu)
        logger.debug("Starting block id=%s: %s", name, block)
        self.latest, self.ended = block, False
        capture.set_block(block)

    def _place(self, name: Any, ipu: int | None) -> program.Block:
        strategy, listed = self._strategy, self._strategy._listed
        if listed:
            require(
                name in listed, f"Unknown Block '{name}' list of expected Blocks: {list(listed)}"
            )
            number, stage = listed[name]
            ipu = ipu if stage._ipu is None else stage._ipu
        else:
            number = self._automatic_stage(name, ipu)
        if ipu is not None and not (isinstance(ipu, int) and ipu >= 0):
            raise create_error(f"Block {name} has ipu_id={ipu!r}, but IPUs are numbered from 0.")
        if not isinstance(strategy, _IPhasedExecution):
            return program.Block(number, number if ipu is None else ipu)
        if ipu is None:
            ipu = 0 if strategy._serial else number % 2
        if not strategy._serial and number % 2 != ipu % 2:
            raise create_error(
                "When phases are executed in parallel: even phases must run on even IPUs and odd "
                f"phases on odd IPUs. Block {name} is in phase {number}, on IPU {ipu}."
            )
        return program.Block(number, ipu, number)

    def _automatic_stage(self, name: Any, ipu: int | None) -> int:
        stages = self._automatic_stages
        if name in stages:
            return stages[name]
        if self._strategy._auto_stage == AutoStage.AutoIncrement:
            return stages.setdefault(name, len(stages) + 1)
        if ipu is None:
            raise AssertionError(
                "poptorch.AutoStage.SameAsIpu was selected but no IPU was specified for block "
                f"{name}. Give it an ipu_id."
            )
        return stages.setdefault(name, ipu)


_placer: ContextVar[_Placer | None] = ContextVar("poptorch_block_placer", default=None)


@contextlib.contextmanager
def placing(strategy: _IExecutionStrategy) -> Iterator[None]:
    """Make blocks take effect. What runs before the first one is in stage 0, on IPU 0."""
    placer = _Placer(strategy)
    token = _placer.set(placer)
    try:
        capture.set_block(placer.latest)
        yield
    finally:
        _placer.reset(token)


@contextlib.contextmanager
def in_any_block() -> Iterator[None]:
    """For operators that the user did not write: between blocks, they join the one before."""
    placer = _placer.get()
    assert placer is not None
    capture.set_block(placer.latest)
    yield
    capture.set_block(None if placer.ended else placer.latest)


class Block(torch.nn.Module):
    """A context whose operators form one block. After it ends, another must begin."""

    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        super().__init__()
        self._user_id = user_id
        self._ipu_id = ipu_id

    @staticmethod
    def useAutoId() -> None:
        """Number the unnamed blocks that follow from "0"."""
        if placer := _placer.get():
            placer.next_id = 0

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        """Begin a block that lasts until the next one begins."""
        if placer := _placer.get():
            placer.begin(placer.new_name() if user_id in (None, "") else user_id, ipu_id)

    def __enter__(self) -> None:
        self.start(self._user_id, self._ipu_id)

    def __exit__(self, *_: object) -> None:
        if placer := _placer.get():
            placer.ended = True
            capture.set_block(None)


class _BlockHook:
    """Begins a block before a module runs. Saved models name this class, so do not move it."""

    def __init__(self, user_id: str | None, ipu_id: int | None) -> None:
        self._user_id = user_id
        self._ipu_id = ipu_id

    def __call__(self, *_: object) -> None:
        if placer := _placer.get():
            name = placer.name_of(self) if self._user_id is None else self._user_id
            placer.begin(name, self._ipu_id)

    def __repr__(self) -> str:
        return f"BeginBlock(user_id={self._user_id}, ipu_id={self._ipu_id})"


class LegacyBeginBlockFn(Block):
    """What ``BeginBlock`` makes of a function."""

    def __init__(
        self,
        layer_to_call: Callable[..., Any],
        user_id: str | None = None,
        ipu_id: int | None = None,
    ) -> None:
        super().__init__(user_id, ipu_id)
        self._function = layer_to_call
        self.register_forward_pre_hook(_BlockHook(user_id, ipu_id))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def _hook_keys(module: torch.nn.Module) -> list[int]:
    return [key for key, hook in module._forward_pre_hooks.items() if isinstance(hook, _BlockHook)]


def BeginBlock(
    layer_to_call: Callable[..., Any], user_id: str | None = None, ipu_id: int | None = None
) -> torch.nn.Module:
    """Begin a block whenever a layer runs. A module is changed in place, and keeps its names."""
    if not callable(layer_to_call):
        raise create_error("module is not an instance of torch.nn.Module or function.")
    if not isinstance(layer_to_call, torch.nn.Module):
        return LegacyBeginBlockFn(layer_to_call, user_id, ipu_id)
    if _hook_keys(layer_to_call):
        raise create_error(
            "module has already been assigned to a block. Call poptorch.removeBlocks() first."
        )
    layer_to_call.register_forward_pre_hook(_BlockHook(user_id, ipu_id))
    return layer_to_call


def BlockFunction(
    user_id: str | None = None, ipu_id: int | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that runs a function inside a ``Block``."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def in_block(*args: Any, **kwargs: Any) -> Any:
            with Block(user_id, ipu_id):
                return function(*args, **kwargs)

        return in_block

    return decorate


def removeBlocks(module: torch.nn.Module) -> None:
    """Undo ``BeginBlock`` on a module and everything in it."""
    require(isinstance(module, torch.nn.Module), f"Expected a module, not {type(module)}.")
    for part in module.modules():
        for key in _hook_keys(part):
            del part._forward_pre_hooks[key]


def module_repr(m: torch.nn.Module) -> str:
    """Like ``repr``, but shows where blocks begin."""
    hooks = "".join(f"{m._forward_pre_hooks[key]!r} " for key in _hook_keys(m))
    inner = [f"({name}): {module_repr(child)}" for name, child in m.named_children()]
    body = "\n".join(filter(None, [m.extra_repr(), *inner]))
    if inner or "\n" in body:
        body = "\n  " + body.replace("\n", "\n  ") + "\n"
    return f"{hooks}{m._get_name()}({body})"


def print_module(m: object) -> None:
    """``poptorch.print``: like ``print``, but a module shows where its blocks begin."""
    print(module_repr(m) if isinstance(m, torch.nn.Module) else m)

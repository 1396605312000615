"""Operators that hold graphs. They are Python objects, which the dispatcher never sees."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tremula._torch.tracing import active_tracer
from tremula.graph import Spec

_FUNCTIONALIZE = torch._C.DispatchKey.Functionalize


class Nested:
    """Calling one while tracing records a node, whose one argument is the list of operands.

    Its results have memory of their own, and autograd knows nothing of them.
    """

    __name__ = "nested"
    namespace, tags = "tremula", ()
    _schema = torch._C.parse_schema("tremula::nested(Tensor[] operands) -> Tensor[]")

    def __init__(self, results: Sequence[Spec]) -> None:
        self.results = results

    def __call__(self, operands: Sequence[Tensor]) -> list[Tensor]:
        if not torch._C._dispatch_tls_is_dispatch_key_included(_FUNCTIONALIZE):
            return self._record(list(operands))
        for operand in operands:
            torch._sync(operand)
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_FUNCTIONALIZE)):
            results = self._record([torch._from_functional_tensor(x) for x in operands])
        return [torch._to_functional_tensor(x) for x in results]

    def _record(self, operands: list[Tensor]) -> list[Tensor]:
        tracer = active_tracer()
        results = [tracer.empty(spec) for spec in self.results]
        tracer.add(results, self, (operands,), {})
        return results

    def __str__(self) -> str:
        return self.__name__

"""Records the hooks of ``Tensor.register_hook`` as gradient rules."""

from collections.abc import Callable

from torch import Tensor, fx
from torch.utils.hooks import RemovableHandle

from tremula._torch.functional import is_in_place
from tremula.capture.recorder import Recorder
from tremula.errors import CaptureError
from tremula.graph import is_view
from tremula.program import note

Hook = Callable[[Tensor], Tensor | None]


class TensorHooks:
    """Collects hooks until the forward pass is over, since it may add more, or remove some."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._hooks: list[tuple[Tensor, fx.Node, Hook, RemovableHandle | None]] = []

    def add(self, tensor: Tensor, hook: Hook, handle: RemovableHandle | None = None) -> None:
        if self._recorder.training:
            self._recorder.resolve(tensor)
            self._hooks.append((tensor, self._recorder.node(tensor), hook, handle))

    def record(self) -> None:
        """Each rule goes in straight after its tensor, so the last to go in runs last."""
        hooks, self._hooks = self._hooks, []
        for tensor, node, hook, handle in hooks:
            table = handle.hooks_dict_ref() if handle else None
            if node.users and (handle is None or table is None or handle.id in table):
                self._record(tensor, node, hook)

    def _record(self, tensor: Tensor, node: fx.Node, hook: Hook) -> None:
        writes = [user for user in node.users if is_in_place(user) and user.args[0] is node]
        if writes and (node.op == "placeholder" or is_view(node)):
            raise CaptureError(
                "A parameter or a view that has a gradient hook cannot be changed in place in a "
                "compiled model. Register the hook on a clone() of it.",
                note(writes[0]).source,
            )

        def backward(gradient: Tensor) -> list[Tensor | None]:
            result = hook(gradient)
            return [gradient if result is None else result]

        recorder = self._recorder
        latest = recorder.node(tensor)
        recorder.bind(tensor, node)
        recorder.intercept([tensor], lambda: recorder.with_gradient([tensor], [tensor], backward))
        if latest is not node:
            recorder.bind(tensor, latest)

"""What ``tremula run`` and ``poprun --compat`` do for programs that need more than the SDK's API.

Both put the folder ``startup`` first on ``PYTHONPATH``, so it reaches the program's child
processes too. It holds ``horovod``, and a ``sitecustomize`` that calls ``install``.
"""

import os
from collections.abc import Mapping
from types import ModuleType

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What to set in ``environment`` for the Python processes that start in it to ``install``."""
    paths = environment.get("PYTHONPATH", "")
    others = [path for path in paths.split(os.pathsep) if path != _STARTUP] if paths else []
    return {"PYTHONPATH": os.pathsep.join([_STARTUP, *others])}


def install() -> None:
    """Change this process. Nothing heavy is imported: each change waits for its module."""
    from tremula.compat import checkpoints, extensions, imports, libraries, old_python, old_torch

    def prepare_torch(torch: ModuleType) -> None:
        checkpoints.allow_arguments(torch)
        old_torch.allow_byte_masks(torch)

    libraries.pretend_built()
    extensions.supply()
    imports.call_after(
        {
            "cppimport.import_hook": extensions.supply,
            "dataclasses": old_python.allow_shared_defaults,
            "ctypes": libraries.skip_loading,
            "examples_utils.load_lib_utils.load_lib_utils": libraries.skip_building,
            "torch": prepare_torch,
            "torch.utils.data.sampler": old_torch.allow_data_source,
            "torch_geometric.data": checkpoints.allow_graphs,
            "torch_geometric.loader.cluster": checkpoints.allow_clusters,
            "transformers.models.*.configuration_*": checkpoints.allow_configurations,
            "yacs.config": checkpoints.allow_yacs,
        }
    )

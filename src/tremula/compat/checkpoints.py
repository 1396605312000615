"""Lets ``torch.load`` read the settings that programs keep in their checkpoints.

The SDK's PyTorch unpickled anything; today's takes only the classes that it is told about.
These classes only hold values, so a checkpoint still cannot name a function to run.
"""

from types import ModuleType


def allow_arguments(torch: ModuleType) -> None:
    import argparse

    torch.serialization.add_safe_globals([argparse.Namespace])


def allow_configurations(module: ModuleType) -> None:
    """Allow the Hugging Face configurations that ``module`` defines, such as ``BertConfig``."""
    import torch
    from transformers.configuration_utils import PretrainedConfig

    classes = [each for each in vars(module).values() if isinstance(each, type)]
    torch.serialization.add_safe_globals(
        [each for each in classes if issubclass(each, PretrainedConfig)]
    )

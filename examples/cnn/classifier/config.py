"""Named configurations in a YAML file, checked exactly as the flags that they stand for."""

import argparse
import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from classifier.errors import UsageError


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and leaves numbers as text for each flag's own type to read.

    YAML 1.1 would read 010 as 8 and 1:30 as 90.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                is_setting = not isinstance(value, yaml.MappingNode)
                name = key.value.replace("-", "_") if is_setting else key.value
                if name in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                    )
                seen.add(name)
        return super().construct_mapping(node, deep)


for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", yaml.SafeLoader.construct_yaml_str)


def read(path: Path, name: str, parser: argparse.ArgumentParser) -> dict[str, Any]:
    """The settings of configuration ``name``, by their names in the parsed arguments."""
    try:
        with path.open("rb") as stream:
            configurations = yaml.load(stream, _Loader)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.reader.ReaderError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(configurations, dict):
        raise UsageError(f"{path} must map configuration names to their settings.")
    if name not in configurations:
        known = ", ".join(map(str, configurations))
        raise UsageError(f"{path} has no configuration {name!r}. It has: {known}.")
    if not isinstance(configurations[name], dict):
        raise UsageError(f"In {path}, {name!r} must hold indented 'setting: value' lines.")

    actions = {action.dest: action for action in parser._actions}
    for reserved in ("help", "config", "config_file", "checkpoint_input_path"):
        actions.pop(reserved, None)
    settings = {}
    for key, value in configurations[name].items():
        setting = str(key).replace("-", "_")
        if setting not in actions:
            raise UsageError(
                f"In {path}, {name!r} has the unknown setting {key!r}. "
                f"{suggestion(setting, actions)}See --help for the settings."
            )
        try:
            settings[setting] = _convert(actions[setting], value)
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise UsageError(f"In {path}, {name!r} has a bad {key}: {error}.") from None
    return settings


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of ``known``, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f"Did you mean {nearest[0]!r}? " if nearest else ""


def _convert(action: argparse.Action, value: Any) -> Any:
    if value is None:
        if action.default:
            raise ValueError("it has no value")
        return action.default
    if action.nargs == 0:
        switch = {"true": True, "1": True, "false": False, "0": False}.get(str(value).lower())
        if switch is None:
            raise ValueError(f"{value!r} is not true or false")
        return switch
    if action.nargs in ("*", "+"):
        items = value if isinstance(value, list) else [value]
        return [_convert_one(action, item) for item in items]
    return _convert_one(action, value)


def _convert_one(action: argparse.Action, text: Any) -> Any:
    if not isinstance(text, str):
        raise ValueError(f"expected one number or word, not {text!r}")
    value = action.type(text.strip()) if callable(action.type) else text.strip()
    if action.choices is None:
        return value
    if value.lower() not in action.choices:
        raise ValueError(f"{text!r} is not one of {', '.join(action.choices)}")
    return value.lower()

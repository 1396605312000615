"""The files that sessions write: ONNX models, with a record of ours in their metadata.

The record is JSON under the key ``tremula.checkpoint``. It has the format's version, what
automatic loss scaling has learned, and the settings that decide how results are rounded. That of
an exported executable also has a digest of the graph and of its batching.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

import tremula
from popart._builder.files import PathLike, StoredModel
from popart._errors import popart_exception
from tremula.onnx import to_numpy
from tremula.runtime.executable import Executable

_KEY, _VERSION = "tremula.checkpoint", 1


def read(source: bytes | PathLike) -> StoredModel:
    """A model, which is refused if a later release wrote its record."""
    stored = StoredModel.read(source)
    record_of(stored.model)
    return stored


def record_of(model: onnx.ModelProto) -> dict[str, Any]:
    """Empty for a model that no session wrote."""
    text = next((entry.value for entry in model.metadata_props if entry.key == _KEY), None)
    if text is None:
        return {}
    try:
        record = json.loads(text)
        if record["version"] > _VERSION:
            raise popart_exception(
                f"The model is a checkpoint of format version {record['version']}, and this "
                f"release reads up to {_VERSION}. Upgrade Tremula."
            )
        factor, streak = record.get("dynamic_scale", (1, 0))
        if not (0 < factor < math.inf and math.isfinite(streak)):
            raise ValueError("the loss scale is out of range")
    except (ValueError, TypeError, KeyError) as error:
        raise popart_exception(
            f"The model's metadata {_KEY!r} is damaged ({error}). Remove that entry to use the "
            "weights without it."
        ) from error
    return record


def make_record(executable: Executable) -> dict[str, Any]:
    summary = executable.summary()
    optimizer = executable.plan.optimizer
    scales = optimizer is not None and optimizer.automatic_loss_scaling
    return {
        "version": _VERSION,
        "written_by": f"tremula {tremula.__version__}",
        **({"dynamic_scale": executable.dynamic_scale} if scales else {}),
        "backend": summary.backend,
        "fusion_width": summary.fusion_width,
        "threads": torch.get_num_threads(),
    }


def digest(model: onnx.ModelProto, settings: Any) -> str:
    """Of a model's nodes, and of ``settings``, which must suit JSON."""
    total = hashlib.sha256(json.dumps(settings).encode())
    for node in model.graph.node:
        total.update(node.SerializeToString(deterministic=True))
    return total.hexdigest()


def write(
    stored: StoredModel,
    filename: PathLike,
    tensors: Mapping[str, Tensor],
    owners: Mapping[str, str],
    record: Mapping[str, Any] | None,
) -> None:
    """Save the model with new values. ``owners`` has the weight of each optimiser tensor."""
    model = onnx.ModelProto()
    model.CopyFrom(stored.model)
    copy = StoredModel(model, dict(stored.external), stored.origin)
    protos = {proto.name: proto for proto in model.graph.initializer}
    for name, x in tensors.items():
        listed = bool(protos[owners.get(name, name)].float_data) and x.dtype == torch.float32
        if name not in protos:
            protos[name] = model.graph.initializer.add()
            copy.store_beside(name, owners[name])
        array = to_numpy(x, protos[name].data_type or None)
        protos[name].CopyFrom(numpy_helper.from_array(array, name))
        if listed:  # Programs read the field that their weights came in.
            protos[name].ClearField("raw_data")
            for piece in x.reshape(-1).split(2**20):
                protos[name].float_data.extend(piece.tolist())
    if record is not None:
        entries = (entry for entry in model.metadata_props if entry.key == _KEY)
        (next(entries, None) or model.metadata_props.add(key=_KEY)).value = json.dumps(record)
    copy.save(filename)
    stored.external |= {name: copy.external[name] for name in stored.external}

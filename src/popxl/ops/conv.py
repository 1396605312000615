"""Convolutions, pools and resampling, of ``[batch, channel, ...]``, with ONNX's meanings.

Padding lists the start of every axis, and then the end of every axis.
"""

from collections.abc import Sequence
from typing import Any, Literal

from popart._internal.ir.base import Function
from popart._internal.ir.op import MultiConvOptions
from popart._internal.rows import borrowed
from popxl.ops.float8 import scaled_product
from popxl.ops.utils import choice, emit
from popxl.tensor import Tensor

PadType = Literal["not_set", "same_upper", "same_lower", "valid"]
Sizes = Sequence[int] | None
_PADS = {"not_set": "NOTSET"} | {
    name: name.upper() for name in ("same_upper", "same_lower", "valid")
}


def _windowed(
    name: str, stride: Sizes, padding: Sizes, dilation: Sizes, pad_type: str, **others: Any
) -> Function:
    def of_rank(x: Any, *rest: Any) -> Any:
        """The defaults are for two axes, and mean the same for any number."""
        given = {"strides": (stride, 1), "pads": (padding, 0), "dilations": (dilation, 1)}
        own = {k: [*v] for k, (v, plain) in given.items() if v and set(v) != {plain}}
        return borrowed(name, 11, auto_pad=mode, **own, **others)(x, *rest)

    mode = choice("pad type", pad_type, _PADS)
    return of_rank


def _hinted(result: Tensor, *hints: Any) -> Tensor:
    op: Any = result._pb_tensor.producer
    op.setConvOptions(MultiConvOptions(*(list(hint or ()) for hint in hints)))
    return result


def conv(
    t: Tensor,
    weight: Tensor,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Sequence[float] | None = None,
    partials_types: Sequence[str] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    function = _windowed("Conv", stride, padding, dilation, pad_type, group=groups)
    result = emit("Conv", function, {"t": t, "weight": weight})
    return _hinted(result, available_memory_proportions, partials_types, enable_conv_dithering)


def conv_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Sequence[float] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """``conv`` of 8-bit floats, times ``2**log2_scale``, in float16."""
    function = _windowed("Conv", stride, padding, dilation, pad_type, group=groups)
    result = scaled_product("Conv", function, t, weight, log2_scale)
    return _hinted(result, available_memory_proportions, ["half"], enable_conv_dithering)


def _transposed(extra: Sizes, shape: Sizes, groups: int, *window: Any) -> Function:
    ends: dict[str, Any] = {"output_padding": [*(extra or ())], "output_shape": [*(shape or ())]}
    return _windowed("ConvTranspose", *window, group=groups, **ends)


def conv_transpose(
    t: Tensor,
    weight: Tensor,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    available_memory_proportions: Sequence[float] | None = None,
    partials_types: Sequence[str] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    function = _transposed(
        output_padding, output_shape, groups, stride, padding, dilation, pad_type
    )
    result = emit("ConvTranspose", function, {"t": t, "weight": weight})
    return _hinted(result, available_memory_proportions, partials_types, enable_conv_dithering)


def conv_transpose_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    available_memory_proportions: Sequence[float] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    function = _transposed(
        output_padding, output_shape, groups, stride, padding, dilation, pad_type
    )
    result = scaled_product("ConvTranspose", function, t, weight, log2_scale)
    return _hinted(result, available_memory_proportions, ["half"], enable_conv_dithering)


def _pool(
    kind: str,
    t: Tensor,
    kernel: Sequence[int],
    out_pads: Sizes,
    spread: Sizes,
    ceil: bool,
    *window: Any,
) -> Tensor:
    if any(out_pads or ()) or set(spread or (1,)) != {1}:
        raise NotImplementedError(
            "A pool takes no out_pads or in_dilations. Pad its input instead."
        )
    function = _windowed(kind, *window, kernel_shape=[*kernel], ceil_mode=ceil)
    return emit(kind, function, {"t": t})


def average_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sizes = None,
    padding: Sizes = None,
    out_pads: Sizes = None,
    dilation: Sizes = None,
    in_dilations: Sizes = None,
    auto_pad: PadType = "not_set",
    ceil_mode: bool = False,
) -> Tensor:
    """Padding does not count towards the mean."""
    window = stride, padding, dilation, auto_pad
    return _pool("AveragePool", t, kernel_size, out_pads, in_dilations, ceil_mode, *window)


def max_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sizes = None,
    padding: Sizes = None,
    out_pads: Sizes = None,
    dilation: Sizes = None,
    in_dilations: Sizes = None,
    auto_pad: PadType = "not_set",
    ceil_mode: bool = False,
    storage_order: Literal["row", "column"] = "row",
) -> Tensor:
    """``storage_order`` numbers the positions of the maxima, which are not returned."""
    choice("storage order", storage_order, {"row": 0, "column": 1})
    window = stride, padding, dilation, auto_pad
    return _pool("MaxPool", t, kernel_size, out_pads, in_dilations, ceil_mode, *window)


def interpolate(
    t: Tensor,
    scale_factor: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    """ONNX's Resize, by a factor for each axis."""
    resize = borrowed(
        "Resize",
        11,
        mode=mode,
        nearest_mode=nearest_mode,
        coordinate_transformation_mode=coordinate_transformation_mode,
        cubic_coeff_a=-0.75,
        extrapolation_value=0.0,
    )
    return emit("Resize", lambda x: resize(x, None, [*scale_factor], None), {"t": t})


def roi_align(
    t: Tensor,
    rois: Tensor,
    batch_index: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
) -> Tensor:
    """The mean of ``sampling_ratio`` squared samples in each bin of each box ``x1, y1, x2, y2``."""
    function = borrowed(
        "RoiAlign",
        10,
        output_height=output_size[0],
        output_width=output_size[1],
        spatial_scale=spatial_scale,
        sampling_ratio=sampling_ratio,
        mode="avg",
    )
    return emit("RoiAlign", function, {"t": t, "rois": rois, "batch_index": batch_index})

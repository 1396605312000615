"""PopART's operators, and where it departs from ONNX."""

import functools

from popart._dialect import (  # noqa: F401  They fill the table.
    arithmetic,
    collectives,
    composites,
    departures,
    host,
    layers,
    losses,
    scatters,
    slicing,
    splines,
    subgraphs,
)
from popart._dialect.metadata import broadcast_inputs, variable_settings, written_state
from popart._dialect.names import GRAPHCORE
from popart._dialect.options import DialectOptions
from popart._dialect.placement import annotated
from popart._dialect.refusals import check
from popart._dialect.table import OPERATORS, PopartDialect
from tremula.onnx import Dialect

__all__ = [
    "DialectOptions",
    "broadcast_inputs",
    "building_dialect",
    "make_dialect",
    "variable_settings",
    "written_state",
]


def make_dialect(*, training: bool, options: DialectOptions) -> Dialect:
    return PopartDialect(
        OPERATORS,
        functools.partial(annotated, options, training),
        {GRAPHCORE: 1},
        check,
        effects={(GRAPHCORE, name) for name in ("Abort", "CopyVarUpdate", "PrintTensor")},
        pad_scan_outputs=True,
        options=options,
    )


def building_dialect() -> Dialect:
    return PopartDialect(OPERATORS, opsets={GRAPHCORE: 1}, pad_scan_outputs=True, building=True)

"""The names of the SDK's ``popxl`` package that do not simply work as they do on an IPU."""

from tremula.sdk.entry import Effect, Entry

_HINTS = {
    "ops.remote_code_load": "Code is never moved. The destination is checked.",
    "transforms.decompose_sum": "autodiff already adds gradients as soon as they exist.",
    "transforms.io_tile_exchange": "",
    "transforms.merge_exchange": "",
}
_DIFFERENCES = {
    "ipu io_tiles": "Placement is checked, but all of a replica's IPUs are one real device.",
    "ops.init": 'An "undef" tensor holds zeros.',
    "ops.gather ops.tied_gather": "An index out of range is an error, unless zero_OOR is set.",
    "ops.dynamic_slice ops.dynamic_update ops.dynamic_update_": "A slice out of range is an error.",
    "ops.remote_load ops.remote_load_ ops.remote_store": "An offset out of range is an error.",
    "ops.dropout ops.shaped_dropout ops.random_normal ops.random_uniform": (
        "A seed gives other numbers than on an IPU."
    ),
    "transforms.autodiff": "It may keep other activations than PopART. Use inputs_dict.",
}

ENTRIES: tuple[Entry, ...] = (
    *(Entry(f"popxl.{name}", Effect.HINT, note) for name, note in _HINTS.items()),
    *(
        Entry(f"popxl.{name}", Effect.SEMANTIC, note)
        for names, note in _DIFFERENCES.items()
        for name in names.split()
    ),
)

"""The packages that come with the SDK, or with IPU programs, and that Tremula does not have."""

from tremula.sdk.entry import Effect, Entry

_WAYS_ROUND = {
    "gcipuinfo": "There is no IPU hardware to ask. `tremula devices` lists the virtual IPUs.",
    "horovod.tensorflow": "Only horovod.torch is supplied.",
    "libpvti": "Use poptorch.profiling.Channel, or torch.profiler.record_function.",
    "pva": "There are no PopVision profiles to read. Call report() on the compiled model.",
}

ENTRIES: tuple[Entry, ...] = tuple(
    Entry(name, Effect.IMPOSSIBLE, note) for name, note in _WAYS_ROUND.items()
)

"""The options of the SDK's ``poprun``. Its parser takes the hints from here."""

from tremula.sdk.entry import Effect, Entry

HINTS: dict[str, str] = {
    "--ipu-link-routing-type": "text",
    "--num-ilds": "count",
    "--offline-target": "text",
    "--remove-partition": "switch",
    "--reset-partition": "switch",
    "--sync-type": "text",
    "--update-partition": "switch",
    "--vipu-allocation": "text",
    "--vipu-cluster": "text",
    "--vipu-partition": "text",
    "--vipu-partition-attempts": "count",
    "--vipu-server-host": "text",
    "--vipu-server-port": "port",
    "--vipu-server-timeout": "count",
}
"""Options that set IPU hardware up, each with the kind of its value."""

MPI_HINTS: dict[str, int] = {
    "--allow-run-as-root": 0,
    "--display-map": 0,
    "--map-by": 1,
    "--oversubscribe": 0,
    "--prefix": 1,
    "--report-bindings": 0,
}
"""Options inside ``--mpi-global-args`` that tune Open MPI, each with its number of values."""

IMPOSSIBLE: dict[str, str] = {
    "--distribute-ssh-keys": "Install your key on each host with ssh-copy-id.",
    "--synchronise-python-venv": "Install the environment on each host, or use --remote-python.",
}
"""Switches that can only be off, each with the way round."""

_SEMANTIC = {
    "--num-instances": "Defaults to one for each host.",
    "--num-replicas": "Defaults to one for each instance.",
    "--ipus-per-replica": "",
    "--host": "",
    "--host-file": "",
    "--import-config": "Reads lines of name=value.",
    "--export-config": "Stores the options that were given, and not the command.",
    "--overwrite-config": "",
    "--version-format": "",
    "--host-subnet": "Also takes an interface's name.",
    "--mpi-global-args": "No MPI runs: the usual options are translated, and unknown ones refused.",
    "--mpi-local-args": "The same as --mpi-global-args.",
    "--instance-mpi-local-args": "Takes -x options only.",
    "--only-output-from-instance": "A failing instance's error is shown all the same.",
    "--only-stdout-from-instance": "",
    "--only-stderr-from-instance": "",
    "--numa-aware": "Pins each instance to its share of the cores.",
    "--process-placement": "Anything but `disabled` pins each instance to its share of the cores.",
    "--executable-cache-path": "Sets TREMULA_CACHE_DIR.",
    "--autoreport-dir": "Gives each instance its own folder for Tremula's reports.",
    "--offline-mode": "Starts the job even if the pool is too small for it.",
    "--print-topology": "",
    "--compat": "Tremula's own: starts each instance as `tremula run` does.",
}

ENTRIES: tuple[Entry, ...] = (
    *(Entry(name, Effect.SEMANTIC, note) for name, note in _SEMANTIC.items()),
    *(Entry(name, Effect.HINT) for name in HINTS),
    *(Entry(f"--mpi-global-args={name}", Effect.HINT) for name in MPI_HINTS),
    *(Entry(name, Effect.IMPOSSIBLE, note) for name, note in IMPOSSIBLE.items()),
)

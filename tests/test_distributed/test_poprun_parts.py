"""The parts of poprun that need no processes."""

import json
import random
import re
import shlex

import pytest
import torch

import tremula
from tremula.poprun import arguments, failure, messages, parser
from tremula.poprun.console import Console, Display
from tremula.poprun.job import LaunchError
from tremula.runtime import cores
from tremula.sdk import poprun_flags


def parse(line):
    return arguments.parse(shlex.split(line))


def test_a_command_line_written_for_a_pod(monkeypatch):
    monkeypatch.setenv("DATASETS", "/data sets")
    monkeypatch.setenv("SECRET", "stays here")
    request = parse(
        "-vv --vv -H one,user@two --host three --num-instance 8 --num-replicas=16 --num-ilds 2 "
        "--ipus-per-replica 4 --vipu-server-host=pod --vipu-server-port 8090 --reset-partition=no "
        "--update-partition yes --remove-partition --sync-type=ST_POD_NATIVE_DEFAULT "
        "--executable-cache-path /cache --only-output-from-instance 0 --numa-aware 0 "
        "--mpi-global-args '--tag-output --allow-run-as-root --mca btl_tcp_if_include eno1 "
        '--mca plm_rsh_args "-p 2222"\' --mpi-local-args="-x DATASETS -x UNSET -x LEVEL=a=b" '
        "--instance-mpi-local-args '7:-x PROFILE=1' python3 train.py --num 3 --host other -h"
    )
    job = request.job
    assert job.command == ["python3", "train.py", "--num", "3", "--host", "other", "-h"]
    assert (job.instances, job.replicas, job.ipus_per_replica) == (8, 16, 4)
    assert job.hosts == ["one", "user@two", "three"]
    assert [list(job.instances_on(host)) for host in range(3)] == [[0, 1, 2], [3, 4, 5], [6, 7]]
    assert (job.subnet, job.pin_cores) == ("eno1", False)
    assert (job.environment["DATASETS"], job.environment["LEVEL"]) == ("/data sets", "a=b")
    assert job.environment["TREMULA_CACHE_DIR"] == "/cache"
    assert not {"SECRET", "UNSET"} & job.environment.keys()
    assert job.instance_environment == {"7": {"PROFILE": "1"}}
    assert request.remote.command("one")[-4:-1] == ["-p", "2222", "one"]
    assert request.display.only == {"stdout": {0}, "stderr": {0}}
    assert {"--reset-partition", "--num-ilds", "--allow-run-as-root"} <= set(request.hints)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--num-instances 2", "Name a command"),
        ("--num-instances 0 x", "positive whole number"),
        ("--num-instances 2 --num-replicas 3 x", "must be a multiple"),
        ("--num-instances 1 --host a,b x", "at least 2"),
        ("--host localhost,127.0.0.1 x", "twice"),
        ("--host a,,b x", "host names"),
        ("--host=-oOption x", "host names"),
        ("--host a[2-1] x", "rising ranges"),
        ("--host a[0-999]b[0-999] x", "at most 10000 hosts"),
        ("--host a[1,b x", "host names"),
        ("--host-file missing x", "Cannot read missing"),
        ("--host-file /dev/null x", "has none"),
        ("--import-config missing x", "Cannot read missing"),
        ("--version-format xml", "invalid choice"),
        ("--vipu-partition-attempts 0 x", "positive whole number"),
        ("--vipu-server-port 99999 x", "a port"),
        ("--update-partition=maybe x", "yes or no"),
        ("--nonsense=1 x", "unrecognized"),
        ("--only-stdout-from-instance 1 x", "no instance 1"),
        ("--mpi-global-args=--rankfile x", "no meaning without MPI"),
        ("--mpi-local-args=-x x", "needs another value"),
        ("--mpi-local-args='\"' x", "Cannot split"),
        ("--instance-mpi-local-args '1:-x A=1' x", "from 0 to 0"),
        ("--distribute-ssh-keys x", "ssh-copy-id"),
    ],
)
def test_bad_command_lines(line, message):
    with pytest.raises(LaunchError, match=message):
        parse(line)


def test_hosts_come_as_ranges_or_from_a_file(tmp_path):
    request = parse("--host pod[0-2,4],me@r[1,2]n[09-10] --vipu-partition-attempts 3 x")
    racks = ["me@r1n09", "me@r1n10", "me@r2n09", "me@r2n10"]
    assert request.job.hosts == ["pod0", "pod1", "pod2", "pod4", *racks]
    assert request.hints == ["--vipu-partition-attempts"]
    (tmp_path / "hosts").write_text("one\n\n# spare\n pod[1-2] \n")
    assert parse(f"--host-file {tmp_path}/hosts x").job.hosts == ["one", "pod1", "pod2"]
    with pytest.raises(LaunchError, match="exclude each other"):
        parse(f"--host-file {tmp_path}/hosts -H two x")


def test_options_are_stored_and_the_command_line_overrides_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = "-H a,b --num-inst 4 --tag-output no --mpi-local-args '-x A=\"1 # 2\"'"
    first = parse(f"{options} --export-config pod.conf train")
    again = parse("--import-config pod.conf train")
    assert (again.job.hosts, again.job.instances) == (["a", "b"], 4)
    assert (again.job.environment["A"], again.display) == ("1 # 2", first.display)
    changed = parse("--import-config pod.conf -H c --tag-output yes train")
    assert (changed.job.hosts, changed.job.instances) == (["c"], 4)
    assert changed.display == parse("train").display
    with pytest.raises(LaunchError, match="add --overwrite-config"):
        parse("--export-config pod.conf train")
    with pytest.raises(LaunchError, match="must be a multiple"):
        parse("--num-instances 2 --num-replicas 3 --export-config pod.conf --overwrite-config")
    update = "--import-config pod.conf --export-config pod.conf --overwrite-config"
    assert parse(f"{update} --num-replicas 8") is None
    job = parse("--import-config pod.conf train").job
    assert (job.hosts, job.instances, job.replicas) == (["a", "b"], 4, 8)
    (tmp_path / "pod.conf").write_text("instances=4")
    with pytest.raises(LaunchError, match="not 'instances=4'"):
        parse("--import-config pod.conf train")


def test_the_version_comes_as_text_or_json(capsys):
    assert parse("--version") is None
    assert capsys.readouterr().out == f"poprun {tremula.__version__}\n"
    parse("--version --version-format full-json")
    assert torch.__version__.startswith(json.loads(capsys.readouterr().out)["torch"])


def test_every_option_in_the_table_is_known():
    for entry in poprun_flags.ENTRIES:
        assert entry.name.partition("=")[0] in parser.make_parser().types


@pytest.mark.parametrize(
    ("available", "instances", "quota", "expected"),
    [
        ([[0, 4], [1, 5], [2, 6], [3, 7]], 2, None, [((0, 4, 1, 5), 2), ((2, 6, 3, 7), 2)]),
        ([[0], [1], [2]], 2, None, [((0,), 1), ((1, 2), 1)]),
        ([[0, 1]], 2, None, [((0,), 1), ((1,), 1)]),
        ([[0], [1]], 3, None, [((), 1)] * 3),
        ([[0], [1], [2], [3]], 1, 2.5, [((0, 1, 2, 3), 2)]),
    ],
)
def test_cores_are_shared_out(available, instances, quota, expected):
    shares = cores.share_out(available, instances, quota)
    assert [(share.cpus, share.threads) for share in shares] == expected


@pytest.mark.parametrize("seed", range(5))
def test_lines_stay_whole_however_they_arrive(capfdbinary, seed):
    draw = random.Random(seed)
    lines = [[draw.choice(["", "é", "word " * 9]) for _ in range(20)] for _ in range(3)]
    unsent = {index: "\n".join([*each, ""]).encode() for index, each in enumerate(lines)}
    console = Console(Display())
    while waiting := [index for index, data in unsent.items() if data]:
        index, length = draw.choice(waiting), draw.randint(1, 60)
        console.write(index, "stdout", unsent[index][:length])
        unsent[index] = unsent[index][length:]
    shown = capfdbinary.readouterr().out.decode()
    for index, each in enumerate(lines):
        assert re.findall(rf"^\[1,{index}\]<stdout>:(.*)\n", shown, re.MULTILINE) == each


def test_progress_bars_redraw_and_give_way_to_lines(capfdbinary):
    console = Console(Display(only={"stderr": {0, 1}}))
    for instance, data in [(0, b"\r1%"), (0, b"\r2"), (0, b"%"), (2, b"hidden\n"), (1, b"news\n")]:
        console.write(instance, "stderr", data)
        console.flush(everything=True)
    expected = b"\r[1,0]<stderr>:1%\r[1,0]<stderr>:2%\n[1,1]<stderr>:news\n"
    assert capfdbinary.readouterr().err == expected
    assert console.tail(2) == b"hidden\n"


def test_an_instance_that_lost_its_peer_is_not_the_cause():
    start = b"Traceback (most recent call last):\n"
    tails = [start + b"RuntimeError: Connection closed by peer\n", b"", start + b"ValueError\n"]
    assert failure.find_cause({0: 1}, tails.__getitem__) is None
    assert failure.find_cause({0: 1, 1: -9}, tails.__getitem__) == 1
    assert failure.find_suspect({0: 1}, 3, tails.__getitem__) == 2
    assert failure.find_suspect({2: 0, 0: 1}, 3, tails.__getitem__) == 0


def test_messages_are_told_from_stray_text():
    assert messages.parse(b"Welcome") == (b"Welcome", None)
    assert messages.parse(b'$ @poprun-1 {"kind": "exit"}') == (b"$ ", {"kind": "exit"})
    assert messages.parse(b'@poprun-1 {"ki')[1] is None

"""A kill or a full disk, at any moment of a write, leaves the old file or the new one."""

import os
import resource
import signal
import stat
import zipfile

import onnx
import pytest
import torch

import popart
import poptorch
from tests.test_robustness.support import (
    Network,
    Session,
    at_event,
    data,
    fork,
    onnx_model,
    status,
    trainer_of,
)
from tremula.files import replacing

FILE_CALLS = {"open", "write", "flush", "fsync", "replace", "rename", "unlink", "flock"}


class Checkpoint:
    """As the manual advises for a PopTorch program."""

    errors = (OSError, RuntimeError)
    careful_for = 5
    """The moments that are tried thin out, by one more after each so many."""

    def __init__(self, folder):
        self.path = folder / "saved"
        self.trainer, self.optimizer = trainer_of(Network())

    def train(self):
        self.trainer(*data(4))

    def save(self):
        with replacing(self.path) as stream:
            torch.save([self.trainer.state_dict(), self.optimizer.state_dict()], stream)

    def read(self):
        weights, optimizer = torch.load(self.path, weights_only=True)
        return [x.tolist() for x in (*weights.values(), *optimizer["ipu_state"].values())]


class SavedExecutable(Checkpoint):
    errors = poptorch.Error

    def save(self):
        self.trainer.save(self.path)

    def read(self):
        with zipfile.ZipFile(self.path) as archive, archive.open("model.pt") as member:
            assert archive.testzip() is None
            return [
                x.tolist() for x in torch.load(member, weights_only=False)["model"].parameters()
            ]


class ModelToHost:
    errors = popart.popart_exception
    careful_for = 1000

    def __init__(self, folder, external=None):
        self.path, self.session = folder / "saved", Session(*onnx_model(external=external))

    def train(self):
        self.session.train([0])

    def save(self):
        self.session.popart.modelToHost(str(self.path))

    def read(self):
        tensors = onnx.load(self.path, format="protobuf").graph.initializer
        return {x.name: onnx.numpy_helper.to_array(x).tolist() for x in tensors}


class ModelToHostWithExternalData(ModelToHost):
    def __init__(self, folder):
        super().__init__(folder, folder / "weights")


class SavedSession(ModelToHost):
    def save(self):
        self.session.popart.saveExecutable(str(self.path))

    def train(self):
        self.session.train([0]).popart.weightsToHost()


@pytest.fixture(
    params=[Checkpoint, SavedExecutable, ModelToHost, ModelToHostWithExternalData, SavedSession]
)
def writer(request, tmp_path):
    """It has saved once, and trained since."""
    writer = request.param(tmp_path)
    writer.train()
    writer.save()
    writer.train()
    return writer


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_kill_at_any_moment(writer, tmp_path):
    def touches_files(frame, event, function):
        return event == "c_return" and function.__name__ in FILE_CALLS

    def save_until_killed():
        at_event(moment, touches_files, lambda: os.kill(os.getpid(), signal.SIGKILL))
        writer.save()

    before, old, found = contents(tmp_path), writer.read(), []
    moment, code = 0, -signal.SIGKILL
    while code == -signal.SIGKILL:
        moment += 1 + moment // writer.careful_for
        for name, content in before.items():
            (tmp_path / name).write_bytes(content)
        code = status(fork(save_until_killed))
        found.append(writer.read())
    new = found[-1]
    assert code == 0 and moment > 4 and new != old
    assert [n for n, state in enumerate(found, 1) if state not in (old, new)] == []
    assert contents(tmp_path).keys() == before.keys()  # The drafts of the dead have gone.


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_full_disk(writer, tmp_path, share):
    before = contents(tmp_path)

    def save_without_room():
        room = int(share * max(map(len, before.values())))
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(writer.errors):
            writer.save()

    assert status(fork(save_without_room)) == 0
    assert contents(tmp_path) == before


def test_a_living_writers_draft_is_left_alone(tmp_path):
    with replacing(tmp_path / "file") as slow:
        with replacing(tmp_path / "file") as quick:
            quick.write(b"quick")
        slow.write(b"slow")
    assert contents(tmp_path) == {"file": b"slow"}


def test_links_and_permissions_are_kept(tmp_path):
    file, link = tmp_path / ("n" * 255), tmp_path / "latest"
    link.symlink_to(file)
    for mode in (0o600, 0o666):
        with replacing(link, mode) as stream:
            stream.write(b"new")
    assert link.is_symlink() and file.read_bytes() == b"new"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    with pytest.raises(OSError, match="not a regular file"), replacing(tmp_path):
        pass

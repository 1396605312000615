"""Flags, configurations, schedules and checkpoint files."""

import argparse
import errno

import import_helper  # noqa: F401
import pytest
import torch
import yaml
from classifier import ROOT, arguments, checkpoints, models, optimizers
from classifier.errors import UsageError
from torch.optim import lr_scheduler


def settings(flags):
    return arguments.for_training(flags.split())[0]


def configured(tmp_path, text, *flags):
    file = tmp_path / "configs.yml"
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return arguments.for_training(["--config-file", str(file), "--config", "a", *flags])[0]


@pytest.mark.parametrize("folder", ["train", "inference"])
def test_the_shipped_configurations_parse(folder):
    for name, values in yaml.safe_load((ROOT / folder / "configs.yml").read_text()).items():
        flags = ["--config", name]
        args = (
            arguments.for_training(flags)[0]
            if folder == "train"
            else arguments.for_benchmark(flags)
        )
        assert {key: getattr(args, key) for key in values} == values
        assert models.image_size(args) in (32, 224)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_a_configuration(tmp_path, encoding):
    text = (
        "a:\r\n  norm_type: GROUP\r\n  precision: 32.32\r\n"
        "  lr: 1e-3\r\n  epoch: 010\r\n  micro-batch-size: 4\r\n"
        "  pipeline_splits: layer3\r\n  half_partial: yes\r\n  eight_bit_io: true\r\n"
    )
    args = configured(tmp_path, text.encode(encoding), "--micro-batch-size=2", "--no-half-partial")
    assert (args.precision, args.lr, args.epoch) == ("32.32", 0.001, 10)
    assert (args.pipeline_splits, args.eight_bit_io) == (["layer3"], True)
    assert (args.micro_batch_size, args.half_partial, args.norm_type) == (2, False, "group")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("a: {epochs: 2}", "Did you mean 'epoch'"),
        ("a: {epoch: 0}", "bad epoch"),
        ("a: {lr: .nan}", "bad lr"),
        ("a: {lr: }", "bad lr"),
        ("a: {norm_type: layer}", "batch, group, none"),
        ("a: {eight_bit_io: maybe}", "true or false"),
        ("a: {lr: 1, lr: 2}", "twice"),
        ("a: {norm_type: none, norm-type: group}", "twice"),
        ("a: [", "not valid YAML"),
        ("b: {lr: 1}", "It has: b"),
        ("", "must map"),
    ],
)
def test_a_bad_configuration_names_its_fault(tmp_path, text, problem):
    with pytest.raises(UsageError, match=problem):
        configured(tmp_path, text)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--model resnet19", "Did you mean"),
        ("--norm-type group --norm-num-groups 48", "--norm-num-groups"),
        ("--pipeline-splits layer9", "names no layer"),
        ("--pipeline-splits layer3 layer2", "order"),
        ("--model squeezenet1_1 --image-size 4", "--image-size"),
    ],
)
def test_a_bad_model_names_its_fault(flags, problem):
    with pytest.raises(UsageError, match=problem):
        models.create(settings(flags), 10)


@pytest.mark.parametrize(
    ("flags", "oracle"),
    [
        ("--lr-schedule cosine", lambda o: lr_scheduler.CosineAnnealingLR(o, 20)),
        ("--lr-epoch-decay 1 3", lambda o: lr_scheduler.MultiStepLR(o, [5, 15], 0.5)),
        ("--lr-schedule exponential", lambda o: lr_scheduler.ExponentialLR(o, 0.5**0.2)),
        (
            "--lr-schedule exponential --lr-scheduler-freq 0.5",
            lambda o: lr_scheduler.StepLR(o, 10, 0.5),
        ),
        ("--warmup-epoch 2", lambda o: lr_scheduler.LinearLR(o, 0.1, total_iters=9)),
    ],
)
def test_schedules_match_pytorch(flags, oracle):
    args = settings(f"--lr 0.4 --epoch 4 {flags}")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.4)
    scheduler = oracle(optimizer)
    for step in range(20):
        assert optimizers.learning_rate(args, step, 5) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_the_loss_scale_doubles_at_even_intervals():
    args = settings("--epoch 8 --initial-loss-scaling 16 --loss-scaling 128")
    scales = [optimizers.loss_scale(args, epoch) for epoch in range(1, 9)]
    assert scales == [16, 16, 32, 32, 64, 64, 128, 128]


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def fail(_, stream):
        stream.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    checkpoints.save(tmp_path / "a_1.pt", {"epoch": 1})
    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(UsageError, match="No space"):
        checkpoints.save(tmp_path / "a_1.pt", {"epoch": 2})
    assert [checkpoints.load(file)["epoch"] for file in tmp_path.iterdir()] == [1]


def test_foreign_checkpoints_are_refused(tmp_path):
    file = tmp_path / "a.pt"
    for content, problem in [({"version": 99}, "version 99"), (argparse.Namespace(), "damaged")]:
        torch.save(content, file)
        with pytest.raises(UsageError, match=problem):
            checkpoints.load(file)
    for content in (file.read_bytes()[:100], b"", b"hello"):
        file.write_bytes(content)
        with pytest.raises(UsageError, match="damaged"):
            checkpoints.load(file)


def test_the_latest_checkpoint_and_averages(tmp_path):
    for epoch in (10, 2, 9):
        weights = {"w": torch.tensor(float(epoch)), "count": torch.tensor(epoch)}
        content = {"epoch": epoch, "model_state_dict": weights, "optimizer_state_dict": {}}
        checkpoints.save(tmp_path / f"a_{epoch}.pt", content)
    assert checkpoints.load_latest(tmp_path)["epoch"] == 10
    files = checkpoints.find(tmp_path)
    assert checkpoints.average(files, None)["model_state_dict"] == {"w": 7, "count": 10}
    assert (
        checkpoints.average(files, 0.75)["model_state_dict"]["w"] == 2 * 9 / 16 + 9 * 3 / 16 + 2.5
    )

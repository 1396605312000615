"""Whole runs on a few images, against eager PyTorch and against each other."""

import copy
import re

import import_helper  # noqa: F401
import numpy as np
import pytest
import torch
import torchvision
from classifier import arguments, benchmark, training, validation
from classifier.errors import UsageError
from classifier.log import Log
from PIL import Image
from utils import (
    get_current_interpreter_executable,
    get_max_thoughput,
    get_test_accuracy,
    run_script,
)

VALIDATION_IMAGES = 69  # More than one call, and a multiple of no batch size.


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Three classes, of noise in three colours."""
    root, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for split, count in [("train", 18), ("test", VALIDATION_IMAGES)]:
        for index in range(count):
            pixels = random.integers(0, 128, (32, 32, 3), dtype=np.uint8)
            pixels[..., index % 3] += 127
            folder = root / "cifar10" / split / str(index % 3)
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{index}.png")
    return root


@pytest.fixture(autouse=True)
def environment(data, monkeypatch):
    monkeypatch.setenv("TREMULA_DATA", str(data))
    monkeypatch.setenv("TREMULA_BACKEND", "direct")


@pytest.fixture
def small_network(monkeypatch):
    """Stands in for ResNet-18, with the kinds of layer that carry state from step to step."""
    nn = torch.nn

    def get_model(name, num_classes, **_):
        layers = [nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(dropout[0])]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, num_classes))

    dropout = [0.0]
    monkeypatch.setattr(torchvision.models, "get_model", get_model)
    return dropout


def parse(flags):
    common = "--seed 1 --micro-batch-size 2 --gradient-accumulation 3 --norm-num-groups 2"
    return arguments.for_training(f"{common} {flags}".split())


def load(path):
    return torch.load(path, weights_only=True)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--optimizer sgd_combined --loss-scaling 8",
        "--pipeline-splits 3 --recompute-checkpoints 1",
        "--recompute-mode auto --offload-optimizer",
        "--replicas 3 --gradient-accumulation 1 --enable-optimizer-rts",
        "--eight-bit-io --dataloader-worker 1",
    ],
)
def test_training_matches_a_plain_loop(small_network, flags):
    common = "--precision 32.32 --norm-type group --epoch 2 --momentum 0.5 --weight-decay 0"
    args, _ = parse(f"{common} --label-smoothing 0.1 {flags}")
    trainer = training.Trainer(args, Log(None), None)
    plain = training.Trainer(parse(common)[0], Log(None), None)
    plain.model.destroy()
    network = copy.deepcopy(plain._network)
    assert list(trainer.epochs()) == [1, 2]

    optimizer = torch.optim.SGD(network.parameters(), lr=args.lr, momentum=0.5)
    for step in range(6):
        images, labels = plain.batches[step]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(images), labels, label_smoothing=0.1).backward()
        optimizer.step()
    torch.testing.assert_close(trainer.weights(), network.state_dict())


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer adamw --lr-schedule cosine --warmup-epoch 2",
        "--optimizer sgd_combined --momentum 0.9 --initial-loss-scaling 2 --loss-scaling 8",
        "--optimizer rmsprop --precision 16.32 --validation-mode during --validation-frequency 1",
        "--optimizer lamb --auto-loss-scaling --loss-scaling 1e9",
    ],
)
def test_a_resumed_run_equals_the_whole_one(small_network, tmp_path, flags):
    small_network[0] = 0.3
    flags += " --enable-stochastic-rounding --epoch 3"
    training.run(*parse(f"{flags} --checkpoint-output-dir {tmp_path}/whole"))
    first = tmp_path / "whole/resnet18_cifar10_1.pt"
    training.run(
        *arguments.for_training(f"--resume {first} --checkpoint-output-dir {tmp_path}/rest".split())
    )
    whole, rest = (load(tmp_path / run / "resnet18_cifar10_3.pt") for run in ("whole", "rest"))
    torch.testing.assert_close(rest["model_state_dict"], whole["model_state_dict"], rtol=0, atol=0)
    assert (rest["loss"], rest["rng_state"]) == (whole["loss"], whole["rng_state"])
    assert not torch.equal(
        load(first)["model_state_dict"]["0.weight"], whole["model_state_dict"]["0.weight"]
    )


def test_a_run_resumes_with_other_replicas_but_not_another_model(small_network, tmp_path):
    common = "--precision 32.32 --norm-type group --momentum 0.9 --epoch 2"
    training.run(*parse(f"{common} --checkpoint-output-dir {tmp_path}"))
    last = tmp_path / "resnet18_cifar10_2.pt"
    expected = load(last)["model_state_dict"]
    with pytest.raises(UsageError, match="higher --epoch"):
        training.run(*parse(f"--resume {tmp_path}"))
    last.unlink()
    with pytest.raises(UsageError, match="--model resnet18"):
        parse(f"--resume {tmp_path} --model resnet34")
    training.run(*parse(f"--resume {tmp_path} --replicas 3 --gradient-accumulation 1"))
    torch.testing.assert_close(load(last)["model_state_dict"], expected)


def test_validation_matches_eager_pytorch(small_network, data, tmp_path, capsys):
    flags = "--precision 32.32 --epoch 2 --lr 0.0005 --weight-avg-strategy mean"
    training.run(*parse(f"{flags} --checkpoint-output-dir {tmp_path}"))
    capsys.readouterr()
    validation.run(arguments.for_validation(["--checkpoint-input-path", str(tmp_path)]))
    reported = re.findall(r"\((\d+) of 69 images\)", capsys.readouterr().out)

    normalize = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    dataset = torchvision.datasets.ImageFolder(
        data / "cifar10/test", torchvision.transforms.ToTensor()
    )
    images, labels = torch.utils.data.default_collate(list(dataset))
    network, expected = torchvision.models.get_model("", 3).eval(), []
    for name in ("1", "2", "2_averaged"):
        network.load_state_dict(load(tmp_path / f"resnet18_cifar10_{name}.pt")["model_state_dict"])
        expected.append(str((network(normalize(images)).argmax(1) == labels).sum().item()))
    assert reported == expected


def test_the_benchmark_reports_consistent_figures(small_network, capsys):
    benchmark.run(arguments.for_benchmark(["--image-size=32", "--iterations=3", "--replicas=2"]))
    output = capsys.readouterr().out
    mean, lowest = map(float, re.search(r"throughput: (\S+) .*min: (\S+),", output).groups())
    assert 0 < lowest <= mean <= get_max_thoughput(output) + 0.1
    assert "num_ipus: 2" in output


def test_profiling_writes_a_report(small_network, tmp_path):
    training.run(*parse(f"--epoch 1 --validation-mode none --profile --log-dir {tmp_path}"))
    assert "convolution_backward" in (tmp_path / "training/report.html").read_text()


def test_two_instances_train_resnet_and_one_validates_it(tmp_path):
    trained = run_script(
        "poprun",
        f"--num-instances=2 --num-replicas=2 {get_current_interpreter_executable()} train/train.py "
        "--epoch 1 --seed 1 --micro-batch-size 4 --momentum 0.9 --enable-optimizer-rts "
        f"--checkpoint-output-dir {tmp_path}",
        python=False,
    )
    checked = run_script("train/validate.py", f"--checkpoint-input-path {tmp_path}")
    assert get_test_accuracy(trained) == get_test_accuracy(checked)
    assert trained.count(f"of {VALIDATION_IMAGES} images") == 1
    weights = load(tmp_path / "resnet18_cifar10_1.pt")["model_state_dict"]
    torchvision.models.resnet18(num_classes=3).load_state_dict(weights)

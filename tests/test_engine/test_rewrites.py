"""What the CPU back end does to a routine before compiling it, against eager PyTorch."""

import copy
import os
import random

import pytest
import torch
from torch import nn

import poptorch
from tremula._torch import onednn
from tremula.cache import Cache


def compiled(model, iterations=1, backend="inductor"):
    options = poptorch.Options().deviceIterations(iterations)
    options.Tremula.backend(backend)
    return poptorch.inferenceModel(model, options)


def kernels(wrapper):
    assert wrapper.summary().backend == "inductor"
    runner = wrapper._executable._runner
    return [runner.kernels[routine] for routine in runner.step.routines]


class Products(nn.Module):
    def forward(self, lefts, rights):
        return [
            (a.mT if i % 2 else a) @ (b.mT if i % 4 > 1 else b)
            for i, (a, b) in enumerate(zip(lefts, rights, strict=True))
        ]


def test_small_products_of_any_shape_and_layout():
    draw, lefts, rights = random.Random(0), [], []
    for i in range(12):
        m, k, n = (draw.choice([2, 3, 8, 10, 16, 17, 32, 45]) for _ in range(3))
        batch = (3,) * (i % 3 == 0)
        lefts.append(torch.randn(*batch, *((k, m) if i % 2 else (m, k))))
        rights.append(torch.randn(*batch, *((n, k) if i % 4 > 1 else (k, n))))
    wrapper = compiled(Products())
    torch.testing.assert_close(list(wrapper(lefts, rights)), Products()(lefts, rights))
    assert [kernel.flat for kernel in kernels(wrapper)] == [True]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.main = nn.Sequential(nn.Conv2d(8, 16, 3, 2, 1, groups=2), nn.BatchNorm2d(16))
        self.skip = nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False), nn.BatchNorm2d(16))
        self.shared, self.head = nn.Conv2d(16, 16, 1), nn.Linear(16 * 64, 512)

    def forward(self, x):
        x = self.stem(x)
        x = self.shared((self.main(x) + self.skip(x)).relu())
        return self.head((x.relu() + x).flatten(1))


@pytest.mark.skipif(not onednn.is_available(), reason="needs PyTorch with oneDNN, on x86")
@pytest.mark.parametrize("backend", ["direct", "inductor"])
def test_packed_weights_follow_the_host(backend):
    model, x = Residual().eval(), torch.randn(128, 3, 16, 16)
    wrapper = compiled(model, 2, backend)
    for _ in range(2):
        state = {k: v + torch.rand(v.shape) / 9 for k, v in model.state_dict().items()}
        wrapper.load_state_dict(state)
        torch.testing.assert_close(wrapper(x), model(x), atol=1e-3, rtol=1e-4)
    summary = wrapper.summary()
    assert summary.backend == backend
    convolutions = sum(count for row, count in summary.kernels.items() if "convolution" in row)
    assert (convolutions, summary.kernels["packed product"]) == (4, 1)
    wrapper.detachFromDevice()
    torch.testing.assert_close(wrapper(x), model(x), atol=1e-3, rtol=1e-4)


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(256, 256) for _ in range(3)))
        self.layers[0].requires_grad_(False)

    def forward(self, x):
        return poptorch.identity_loss(self.layers(x).square(), "mean")


def test_training_with_a_frozen_layer():
    model, x = Wide(), torch.randn(3 * 128, 256)
    plain, options = copy.deepcopy(model), poptorch.Options().deviceIterations(3)
    options.Tremula.backend("inductor")
    trainer = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), 1.0))
    optimizer = torch.optim.SGD(plain.parameters(), 1.0)
    for _ in range(2):
        trainer(x)
        for batch in x.chunk(3):
            optimizer.zero_grad()
            plain.layers(batch).square().mean().backward()
            optimizer.step()
    assert [kernel.flat for kernel in kernels(trainer)] == [False]
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()))


def test_cache_drops_the_entries_that_were_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setenv("TREMULA_CACHE_LIMIT_MB", "1")
    cache, (a, b, c) = Cache(tmp_path), (digit * 40 for digit in "abc")
    (tmp_path / "notes.txt").write_text("The user's own.")
    for age, key in enumerate((a, b, c)):
        if key == c:
            assert cache.get(a)
        entry = cache.get_or_build(key, lambda folder: (folder / "x").write_bytes(bytes(400_000)))
        os.utime(entry, (age + 1, age + 1))
    assert [cache.get(key) is not None for key in (a, b, c)] == [True, False, True]
    cache.trim(0)
    assert (cache.usage().entries, (tmp_path / "notes.txt").exists()) == (0, True)


class Views(nn.Module):
    """Chains of views of equal axes, which strides and shapes alone cannot tell apart."""

    def __init__(self, seed):
        super().__init__()
        self.seed = seed

    def forward(self, x):
        draw, results = random.Random(self.seed), []
        for _ in range(60):
            axes = draw.sample(range(x.dim()), x.dim())
            x = draw.choice(
                [
                    x.permute(axes),
                    x.transpose(axes[0], axes[-1] - x.dim()),
                    x.unsqueeze(axes[0]) if x.dim() < 5 else x.squeeze(axes[0]),
                    x.reshape(draw.choice([(3, 3, 3), (3, 1, 3, 3), (9, 3), (3, 9)])),
                    x.t() if x.dim() == 2 else x.expand(x.shape),
                ]
            )
            results += [x + 1] * (draw.random() < 0.3)
        return results


@pytest.mark.parametrize("seed", range(8))
def test_shortened_chains_of_views(seed):
    x = torch.randn(3, 3, 3)
    found = poptorch.inferenceModel(Views(seed))(x)
    torch.testing.assert_close(list(found), Views(seed)(x), atol=0, rtol=0)

"""The work that is measured: models of real size, and small ones with small batches."""

from dataclasses import replace
from functools import partial

from benchmarks import models, real_models
from benchmarks.graphs import GRAPHS
from benchmarks.workload import Workload, masked_text, text, tokens


def _images(title: str, name: str, batch: int, **traits: bool) -> Workload:
    build = partial(real_models.from_torchvision, name)
    return Workload(f"{title}, 224x224, batch {batch}", build, (3, 224, 224), batch, **traits)


def _llama(title: str, **settings: bool) -> Workload:
    return Workload(
        f"Llama 135M, 512 tokens, {title}",
        partial(real_models.llama, **settings),
        (512,),
        micro_batch=1,
        sides=("Tremula", "eager", "torch.compile", "Tremula, PyTorch API"),
        sizes={"layers": 30, "vocabulary": 49152},
        draw=text,
        optimizer="adamw",
        rate=1e-4,
    )


def _embedding(title: str, optimizer: str, rate: float, repeats: int) -> Workload:
    return Workload(
        f"Embedding of 1,000,000 x 64, 1,024 x 32 items, {title}",
        real_models.bag_of_items,
        (32,),
        micro_batch=1024,
        sizes={"vocabulary": 1_000_000},
        draw=tokens,
        optimizer=optimizer,
        rate=rate,
        repeats=repeats,
        distinct_batches=64,
    )


REAL = {
    "resnet18-224": _images("ResNet-18", "resnet18", 16, kinks=True),
    "resnet50": _images("ResNet-50", "resnet50", 16, kinks=True),
    "mobilenetv2": _images("MobileNetV2", "mobilenet_v2", 32, kinks=True, dropout=True),
    "efficientnet-b0": _images("EfficientNet-B0", "efficientnet_b0", 32, dropout=True),
    "llama": _llama("all weights"),
    "llama-lora": _llama("LoRA", lora=True),
    "llama-bf16": replace(_llama("bfloat16 autocast", autocast=True), bfloat16=True),
    "bert-mlm": Workload(
        "BERT-base, masked words, 4 x 128 tokens",
        real_models.bert,
        (128,),
        micro_batch=4,
        sizes={"layers": 12, "vocabulary": 30522},
        draw=masked_text,
        dropout=True,
        optimizer="adamw",
        rate=1e-4,
    ),
    "vit-tiny": Workload(
        "ViT-Tiny, 224x224, batch 16",
        real_models.vit_tiny,
        (3, 224, 224),
        micro_batch=16,
        sizes={"layers": 12, "image_size": 224},
        optimizer="adamw",
        rate=1e-4,
    ),
    "lstm": Workload(
        "LSTM, 2 x 256, 100 steps, batch 32",
        partial(real_models.recurrent, "LSTM", 128, 256),
        (100, 128),
        micro_batch=32,
        sizes={"layers": 2},
        optimizer="adamw",
        rate=1e-4,
        repeats=2,
    ),
    "embedding-sgd": _embedding("SGD", "sgd", 1.0, repeats=8),
    "embedding-adamw": _embedding("AdamW", "adamw", 1e-3, repeats=2),
    **GRAPHS,
}

_OURS = ("Tremula, compiled", "eager", "Tremula")
_PEERS = ("torch.compile", "JAX")
_BY_HAND = ("eager, one batch", "torch.compile, one batch", "JAX, one batch")
_MLP = partial(models.mlp, 32, 64, 10)


_EXPORTED = {
    "resnet": ("ResNet-18", "resnet18"),
    "resnet50": ("ResNet-50", "resnet50"),
    "mobilenet": ("MobileNetV2", "mobilenet_v2"),
}


def _onnx(family: str, batch: int) -> Workload:
    title, name = _EXPORTED.get(family, ("MiniLM", None))
    workload = Workload(
        f"ONNX inference, {title}, batch {batch}",
        partial(real_models.from_torchvision, name),
        (3, 224, 224),
        batch,
        ("Tremula, ONNX", "Tremula, PopART", "ONNX Runtime"),
        family=family,
        optimizer=None,
        repeats=16 if batch == 1 else 1,
    )
    return workload if name else replace(workload, build=None, sample=(128,), draw=tokens)


ONNX = {
    f"onnx-{family}-{batch}": _onnx(family, batch)
    for family in (*_EXPORTED, "minilm")
    for batch in (1, 16)
}

SMALL = {
    "mlp": Workload(
        "MLP 32-64-10, batch 8, 1,000 iterations",
        _MLP,
        (32,),
        micro_batch=8,
        sides=(*_OURS, *_PEERS),
        family="mlp",
        kinks=True,
        iterations=1000,
        whole_step=True,
        rate=0.001,
    ),
    "resnet": Workload(
        "ResNet-18, group norm, 2 x 16",
        partial(models.resnet18, group_norm=True),
        (3, 32, 32),
        micro_batch=2,
        sides=(*_OURS, "Tremula, 16.16", "eager, channels first", *_PEERS, *_BY_HAND),
        family="resnet",
        accumulation=16,
        whole_step=True,
        kinks=True,
    ),
    "bert": Workload(
        "BERT-mini, LAMB, 2 x 16, 4 stages",
        models.bert_mini,
        (128,),
        micro_batch=2,
        sides=(*_OURS, "Tremula, PopART", *_PEERS, *_BY_HAND),
        draw=tokens,
        family="bert",
        accumulation=16,
        whole_step=True,
        optimizer="lamb",
        rate=0.001,
        stages=4,
    ),
    "batchnorm": Workload(
        "ResNet-18, BatchNorm, batch 64",
        partial(models.resnet18, group_norm=False),
        (3, 32, 32),
        micro_batch=64,
        whole_step=True,
        sides=(*_OURS, "torch.compile"),
        kinks=True,
    ),
    **ONNX,
    "step": Workload(
        "One training call of the MLP",
        _MLP,
        (32,),
        micro_batch=8,
        sides=("Tremula, compiled, PyTorch API", "eager", "torch.compile", "Tremula, compiled"),
        kinks=True,
        whole_step=True,
        rate=0.001,
        repeats=1000,
    ),
    "call": Workload(
        "One inference call of the MLP",
        _MLP,
        (32,),
        micro_batch=8,
        sides=(*_OURS, "torch.compile"),
        optimizer=None,
        repeats=1000,
    ),
}

WORKLOADS = REAL | SMALL

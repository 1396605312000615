"""Inference throughput and latency."""

import time
from argparse import Namespace

import torch

import poptorch
from classifier import data, distributed, models, options
from classifier.log import Log, Progress, logger

_WARM_UP_CALLS = 2


def run(args: Namespace) -> None:
    Log(args.log_dir)
    settings = options.for_inference(args)
    batches = data.validation_batches(args, models.image_size(args), settings, classes=None)
    classifier = models.Classifier(models.create(args, len(batches.classes)), args).eval()
    model = poptorch.inferenceModel(classifier, settings)
    model.compile(batches[0][0])
    logger.info("%s", model.summary())
    if args.compile_only:
        logger.info("Graph compilation complete, --compile-only was set, exiting.")
        return

    steps = [step % len(batches) for step in range(_WARM_UP_CALLS + args.iterations)]
    calls = []
    distributed.wait()  # The instances compete for the machine, so they must run together.
    with Progress(len(steps), "Benchmark") as progress:
        for images, _ in data.loader(args, settings, batches, steps):
            started = time.perf_counter()
            model(images)
            calls.append([time.perf_counter() - started, *model.getLatency()])
            progress.advance()

    timings = distributed.gather(torch.tensor(calls[_WARM_UP_CALLS:], dtype=torch.float64))
    seconds, shortest, longest, mean = timings.unbind(dim=-1)  # Each is [instance, call].
    slowest = seconds.amax(dim=0)
    images_per_call = len(images) * distributed.instances()
    rates = images_per_call / slowest
    replicas = settings.replication_factor * distributed.instances()
    logger.info("%s results:", args.model)
    logger.info("micro_batch_size: %d", args.micro_batch_size)
    logger.info("data_mode: %s", args.data)
    logger.info("num_ipus: %d", replicas * options.stages(args))
    # Upstream's parser drops the maximum's last seven characters, so it needs seven decimals.
    logger.info(
        "throughput: %.1f samples/sec (mean) (min: %.1f, max: %.7f, std: %.1f)",
        images_per_call / slowest.mean(),
        rates.min(),
        rates.max(),
        rates.std(correction=0),
    )
    logger.info(
        "latency avg: %.3f ms (mean) (min: %.3f, max: %.3f)",
        1000 * mean.mean(),
        1000 * shortest.min(),
        1000 * longest.max(),
    )

"""A loop with Accelerate, with one line added. It also runs under `accelerate launch`."""

import common
import torch
from accelerate import Accelerator

import tremula.frameworks.accelerate


def compute_loss(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return model(**batch).loss


def train(model: torch.nn.Module, data: list, compiled: bool = True) -> None:
    accelerator = Accelerator()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loader = torch.utils.data.DataLoader(data, common.BATCH)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    loss_fn = tremula.frameworks.accelerate.compile(compute_loss) if compiled else compute_loss
    for step, batch in enumerate(loader):
        loss = loss_fn(model, batch)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            accelerator.print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    train(common.model(), common.data())

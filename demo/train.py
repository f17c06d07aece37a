"""Trains the demo model: `python -m quickdit.demo.train`. Needs diffusers and, in practice, a GPU.

It trains diffusers' implementation, since our engine has no backward pass. That our engine then draws the right
pictures from these weights is one more check that the two agree.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import QwenImage21Transformer2DModel
from safetensors.torch import load_file, save_file
from torch import Tensor

from . import CONFIG, MODEL_PATH
from .scenes import Batch, random_batch

NOISE_SHIFT = 3  # towards high noise, where place and shape are decided
EDIT_EVERY = 3


def build_model() -> Any:
    model: Any = QwenImage21Transformer2DModel(
        num_layers=CONFIG.blocks,
        num_attention_heads=CONFIG.heads,
        mlp_ratio=CONFIG.hidden // CONFIG.width,
        context_in_dim=CONFIG.context_dim,
    )
    for layer in (model.img_in, model.txt_in):
        # Under autocast, these two set the dtype of the residual stream and of the timestep.
        layer.register_forward_hook(lambda _layer, _inputs, output: output.float())
    return model


def flow_matching_loss(model: Any, batch: Batch) -> Tensor:
    size, _, height, width = batch.target.shape
    device = batch.target.device
    uniform = torch.rand(size, device=device)
    sigma = NOISE_SHIFT * uniform / (1 + (NOISE_SHIFT - 1) * uniform)
    images = [torch.lerp(batch.target, batch.noise, sigma[:, None, None, None])]
    if batch.reference is not None:
        images.insert(0, batch.reference)
    # diffusers wants a placeholder for each 2 x 2 latents: in the text for a reference, and in the mask for all.
    text, placeholders = batch.context.shape[1], height * width // 4
    is_image = torch.arange(text + len(images) * placeholders, device=device) >= text
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        predicted = model(
            hidden_states=torch.cat([image.flatten(2).mT for image in images], dim=1),
            encoder_hidden_states=F.pad(batch.context, (0, 0, 0, (len(images) - 1) * placeholders)),
            timestep=sigma,
            img_shapes=[[(1, height, width)] * len(images)] * size,
            img_mask=is_image.expand(size, -1),
        ).sample[:, -height * width :]
    return F.mse_loss(predicted.float(), (batch.noise - batch.target).flatten(2).mT)


def train(seconds: float, batch_size: int, device: torch.device, start_from: Path | None) -> dict[str, Tensor]:
    torch.manual_seed(0)
    model = build_model().to(device)
    if start_from:
        model.load_state_dict(load_file(start_from))
    matrices = {weight for weight in model.transformer_blocks.parameters() if weight.ndim == 2}
    optimizers = [
        torch.optim.Muon([w for w in model.parameters() if w in matrices], 4e-3, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([w for w in model.parameters() if w not in matrices], 2e-3, betas=(0.9, 0.95)),
    ]
    start, step = time.monotonic(), 0
    while (remaining := 1 - (time.monotonic() - start) / seconds) > 0:
        loss = flow_matching_loss(model, random_batch(batch_size, step % EDIT_EVERY == 1, device))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        step += 1
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * min(step / 100, 1, remaining / 0.6)
            optimizer.step()
            optimizer.zero_grad()
        if step % 250 == 0:
            print(f"step {step}, {time.monotonic() - start:.0f} s, loss {loss.item():.4f}", flush=True)
    return {name: weight.to("cpu", torch.bfloat16) for name, weight in model.state_dict().items()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains the demo model.")
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("-o", "--output", type=Path, default=MODEL_PATH)
    parser.add_argument("--start-from", type=Path, help="weights to train further")
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    weights = train(args.seconds, args.batch, device, args.start_from)
    save_file(weights, args.output, {"description": "QuickDiT's demo model. It is not Qwen-Image-2.1."})


if __name__ == "__main__":
    main()

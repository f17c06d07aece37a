"""Small checkpoints that diffusers wrote, and diffusers' answers on them."""

import torch
from diffusers import QwenImage21Transformer2DModel

from quickdit.engine import load

CONTEXT_DIM = 48


def diffusers_model(heads=2, blocks=2):
    torch.manual_seed(7)
    model = QwenImage21Transformer2DModel(num_layers=blocks, num_attention_heads=heads, context_in_dim=CONTEXT_DIM)
    for name, weight in model.requires_grad_(False).named_parameters():
        # Every weight matters, and every one is exact in bf16.
        spread = torch.randn_like(weight) * (0.2 if weight.ndim == 1 else weight.shape[1] ** -0.5)
        weight.copy_((spread * (3 if "modulation" in name else 1) + ("attn.norm" in name) * 1.3).bfloat16())
    return model


def velocity(path, *args, **options):
    """Ours, on fixed inputs: to compare one file with another."""
    torch.manual_seed(0)
    model = load(path, *args, device="cpu", **options)
    return model.step(model.prefill(torch.randn(1, 5, CONTEXT_DIM), (3, 4)), torch.randn(1, 64, 3, 4), 0.5)


def fuse_mlp(weights):
    fused = {key: weight for key, weight in weights.items() if ".gate_layer." not in key and ".proj." not in key}
    for key in (key for key in weights if ".gate_layer." in key):
        fused[key.replace("gate_layer", "gate_up")] = torch.cat(
            [weights[key], weights[key.replace("gate_layer", "proj")]]
        )
    return fused


def diffusers_velocity(model, latent, sigma, context, references=(), slots=(), mask=None):
    """Takes our arguments. Each picture needs a multiple of four tokens, as diffusers has a placeholder for four."""
    batch, text = context.shape[:2]
    slots = [*slots, *[text] * (len(references) - len(slots))]
    tokens = list(range(text))
    for slot, reference in reversed(list(zip(slots, references, strict=True))):
        tokens[slot:slot] = [-1] * (reference[0, 0].numel() // 4)
    tokens = torch.tensor(tokens)
    is_image = torch.cat([tokens < 0, torch.ones(latent[0, 0].numel() // 4, dtype=torch.bool)])
    images = [*references, latent]
    result = model(
        hidden_states=torch.cat([image.expand(batch, -1, -1, -1).flatten(2).mT for image in images], dim=1),
        encoder_hidden_states=context[:, tokens],
        timestep=sigma,
        img_shapes=[[(1, *image.shape[2:]) for image in images]] * batch,
        img_mask=is_image.expand(batch, -1),
        encoder_hidden_states_mask=None if mask is None else mask[:, tokens],
    ).sample
    return result[:, -latent[0, 0].numel() :].mT.reshape(latent.shape)

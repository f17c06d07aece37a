"""The model as one masked sequence, token by token, on diffusers' layers. It shares no code with the engine.

diffusers takes only pictures of a multiple of four tokens, and does not centre a reference of the other parity.
"""

import math

import torch
import torch.nn.functional as F


def written_out(model, latent, sigma, context, references, slots, tokens=slice(None)):
    """[channels, tokens], for a batch of one. The last block computes only those tokens of the picture."""
    text, rows, places, sees, at = model.txt_in(context)[0], [], [], [], 0
    for picture, start, stop in zip([*references, latent], [0, *slots], [*slots, len(text)], strict=True):
        for token in text[start:stop]:
            rows.append(token)
            places.append((at, at, at))
            sees.append(len(rows))
            at += 1
        (h, w), (target_h, target_w) = picture.shape[2:], latent.shape[2:]
        rows += model.img_in(picture[0].flatten(1).T)
        top, left = (h % 2 - target_h % 2) / 2 - math.ceil(h / 2), (w % 2 - target_w % 2) / 2 - math.ceil(w / 2)
        places += [(at, top + y, left + x) for y in range(h) for x in range(w)]
        sees += [len(rows)] * (h * w)
        at += max(h, w)
    x, sees, places, everything = torch.stack(rows), torch.tensor(sees), torch.tensor(places), torch.arange(len(rows))
    angles = torch.cat([places[:, [i]] * 1e4 ** -(torch.arange(0, n, 2) / n) for i, n in enumerate((16, 56, 56))], 1)
    phases = torch.tensor([[0.0], [1000 * sigma]]) * 1e4 ** -(torch.arange(128) / 128)
    time = model.time_text_embed.timestep_embedder(torch.cat([phases.cos(), phases.sin()], 1))
    scale1, gate1, scale2, gate2 = model.modulation(time)[(torch.arange(len(x)) >= len(x) - h * w).long()].chunk(4, 1)

    def norm(x, scale):
        return F.layer_norm(x, x.shape[1:], eps=1e-6) * (1 + scale)

    def turned(x):
        return torch.view_as_real(
            torch.view_as_complex(x.unflatten(2, (-1, 2)).contiguous()) * (1j * angles).exp()
        ).flatten(2)

    for block in model.transformer_blocks:
        attn = block.attn
        q, k, v = (
            to(norm(x, scale1)).unflatten(1, (-1, 128)).transpose(0, 1) for to in (attn.to_q, attn.to_k, attn.to_v)
        )
        kept = everything[-h * w :][tokens] if block is model.transformer_blocks[-1] else everything
        q, k = turned(attn.norm_q(q))[:, kept], turned(attn.norm_k(k))
        attended = F.scaled_dot_product_attention(q, k, v, everything < sees[kept, None])
        x = x[kept] + gate1[kept].tanh() * attn.to_out[0](attended.transpose(0, 1).flatten(1))
        x = x + gate2[kept].tanh() * block.img_mlp(norm(x, scale2[kept]))
    return model.proj_out(norm(x, model.norm_out.linear(F.silu(time[1])))).T

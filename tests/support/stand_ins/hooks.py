"""What other people's nodes do through stock's hooks."""

import gc
import logging

import comfy.model_management
import folder_paths
import torch
import torch.nn.functional as F
from comfy.ldm.flux.math import apply_rope1
from comfy.ldm.modules.attention import attention_pytorch
from comfy.patcher_extension import WrappersMP
from safetensors.torch import load_file

from .registry import node


def _own_block(index):
    """The small model's block from nothing but a replacement's arguments, as ControlNet's blocks are run."""
    weights = load_file(folder_paths.get_full_path("diffusion_models", "small.safetensors"))

    def block(args, _extra):
        x, prefix = args["img"], args["prefix_len"]

        def weight(name):
            return weights[f"transformer_blocks.{index}.{name}.weight"].to(x)

        def by_token(pair):
            return torch.cat([pair[0].expand(len(x), prefix, -1), pair[1].expand(-1, x.shape[1] - prefix, -1)], 1)

        scale1, gate1, scale2, gate2 = map(by_token, args["mod"][:4])
        normed = F.layer_norm(x, x.shape[2:], eps=1e-6) * (1 + scale1) + args["mod"][4]
        q, k, v = (F.linear(normed, weight(f"attn.to_{name}")).unflatten(2, (-1, 128)) for name in "qkv")
        q, k = (
            apply_rope1(F.rms_norm(y, [128], weight(f"attn.norm_{n}"), 1e-6), args["pe"])
            for y, n in [(q, "q"), (k, "k")]
        )
        x = x + gate1 * F.linear(args["attn_fn"](q, k, v, 2, preferred_attention=None), weight("attn.to_out.0"))
        normed = F.layer_norm(x, x.shape[2:], eps=1e-6) * (1 + scale2)
        hidden = F.silu(F.linear(normed, weight("img_mlp.gate_layer"))) * F.linear(normed, weight("img_mlp.proj"))
        return {"img": x + gate2 * F.linear(hidden, weight("img_mlp.out"))}

    return block


def _in_place_after(args, extra):
    options = args["transformer_options"]
    shapes = {key: list(args[key].shape) for key in ("img", "vec", "pe")}
    logging.info("block %d of %d: %s, %d", options["block_index"], options["total_blocks"], shapes, args["prefix_len"])
    out = extra["original_block"](args)
    out["img"][..., :9].add_(1)
    return out


def _halved_attention(_original, q, k, v, heads, **options):
    its = options["transformer_options"]
    assert len(its["sigmas"]) == len(q)
    logging.info("override: block %d, %s, %d queries", its["block_index"], its["cond_or_uncond"], q.shape[1])
    return attention_pytorch(q, k, v, heads, **options) / 2  # 0.30's choice for a CPU misreads a bool mask


def _halved_values(q, k, v, pe, attn_mask, extra_options):
    logging.info("attn1_patch: %s, %s, %s", list(q.shape), list(pe.shape), extra_options["img_slice"])
    return {"v": v / 2}


@node("MODEL", model="MODEL", kind="STRING")
def StandInHook(model, kind):
    model = model.clone()
    options, blocks = (
        model.model_options["transformer_options"],
        len(model.get_model_object("diffusion_model").transformer_blocks),
    )

    def post_input(change):
        model.set_model_patch(lambda args: args | change(args), "post_input")

    def add_after_block_0(args):
        return {"img": args["img"] + (args["block_index"] == 0) * (torch.arange(256, device=args["x"].device) < 9)}

    def with_options(**more):
        return lambda args, extra: extra["original_block"](
            args | {"transformer_options": args["transformer_options"] | more}
        )

    def with_arguments(change, indices):
        for index in indices:
            model.set_model_patch_replace(
                lambda args, extra: extra["original_block"](args | change(args)), "dit", "single_block", index
            )

    def add_nine_ones(args):
        return {"img": args["img"] + (torch.arange(256) < 9).to(args["img"])}

    def no_positions(args):
        return {"pe": torch.eye(2).to(args["pe"]).expand_as(args["pe"])}

    def evicting(forward, *args, **kwargs):
        """As ControlNet does when it encodes its picture, inside the forward and with no `pre_run` after."""
        loaded = comfy.model_management.loaded_models(only_currently_used=True)
        comfy.model_management.free_memory(1e30, model.load_device)
        comfy.model_management.load_models_gpu(loaded)
        return forward(*args, **kwargs)

    def evict_and_count(_args):
        """As a VAE does inside a patch. On the CPU, a part that is in RAM is one buffer of bytes."""

        def blocks_alive():
            gc.collect()
            return sum(type(x).__name__ == "BlockWeights" and not x.q_norm.is_meta for x in gc.get_objects())

        before, loaded = blocks_alive(), comfy.model_management.loaded_models(only_currently_used=True)
        model.partially_unload(model.offload_device, 1e30)
        evicted = before - blocks_alive(), model.loaded_size()
        comfy.model_management.load_models_gpu(loaded)
        logging.info("%d blocks freed, %d bytes loaded; %d more blocks than before", *evicted, blocks_alive() - before)
        return {}

    {
        "nothing": lambda: post_input(lambda args: {}),
        "add to the input": lambda: post_input(add_nine_ones),
        "add before block 1": lambda: with_arguments(add_nine_ones, [1]),
        "no positions": lambda: post_input(no_positions),
        "no positions in each block": lambda: with_arguments(no_positions, range(blocks)),
        "shear": lambda: post_input(lambda args: {"pe": args["pe"] + 1}),
        "drop a token": lambda: post_input(lambda args: {"img": args["img"][:, 1:]}),
        "add after block 0": lambda: model.set_model_patch(add_after_block_0, "single_block"),
        "add in place of block 0": lambda: model.set_model_patch_replace(_in_place_after, "dit", "single_block", 0),
        "own blocks": lambda: [
            model.set_model_patch_replace(_own_block(i), "dit", "single_block", i) for i in range(blocks)
        ],
        "halve attention": lambda: options.update(optimized_attention_override=_halved_attention),
        "halve each block's attention": lambda: [
            model.set_model_patch_replace(
                with_options(optimized_attention_override=_halved_attention), "dit", "single_block", i
            )
            for i in range(blocks)
        ],
        "attn1_patch of one block": lambda: model.set_model_patch_replace(
            with_options(patches={"attn1_patch": [_halved_values]}), "dit", "single_block", 1
        ),
        "halve values": lambda: model.set_model_attn1_patch(_halved_values),
        "no positions for q and k": lambda: model.set_model_attn1_patch(lambda *_, pe, **__: no_positions({"pe": pe})),
        "drop a key": lambda: model.set_model_attn1_patch(lambda q, k, v, **_: {"k": k[:, :, 1:], "v": v[:, :, 1:]}),
        "evict after the input": lambda: post_input(evict_and_count),
        "evict": lambda: model.add_wrapper(WrappersMP.DIFFUSION_MODEL, evicting),
    }[kind]()
    return model

"""What a converter does to a model to suit GGUF: shapes that we repair, and losses that we can only name."""

import json
import math
import re

from .gguf_header import Header, damaged

ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
# Writers in C++ drop leading 1s. These tensors have one, and that many dimensions.
_DIMENSIONS = {
    r"(x|cap|siglip)_pad_token|txtfusion\.projector\.weight": 2,
    r"(blocks\.\d+|head)\.modulation|emb_pos": 3,
    r"padding_tokens|casual_audio_encoder\.weights|motion_encoder\.enc\.net_app\.convs\..*[12]\.bias": 4,
}
# They also merge the first two of five dimensions. The bias gives the first.
_FIVE_DIMENSIONS = re.compile(r"(.*(?:patch_embedding\w*|cond_encoder|frame_packer\.proj\w*))\.weight")
_NEEDS_CONFIG = "audio_adaln_single.linear.weight"  # a key of the models whose sizes ComfyUI takes from the metadata


def real_shapes(header: Header, name: str) -> dict[str, tuple[int, ...]]:
    shapes = {key: tensor.shape for key, tensor in header.tensors.items()}
    for key, shape in shapes.items():
        if ORIGINAL_SHAPE + key in header.values:
            stated = header.values[ORIGINAL_SHAPE + key]
            is_shape = isinstance(stated, tuple) and all(type(size) is int and size > 0 for size in stated)
            if not is_shape or math.prod(stated) != math.prod(shape):
                raise damaged(name, f"the original shape of {key} does not fit its size")
            shapes[key] = stated
        elif len(shape) == 4 and (layer := _FIVE_DIMENSIONS.fullmatch(key)):
            outputs = math.prod(shapes.get(f"{layer[1]}.bias", shape[:1]))
            if 0 < outputs < shape[0] and shape[0] % outputs == 0:
                shapes[key] = outputs, shape[0] // outputs, *shape[1:]
        else:
            found = (count for pattern, count in _DIMENSIONS.items() if re.search(rf"(^|[._])({pattern})$", key))
            shapes[key] = (1,) * (next(found, 0) - len(shape)) + shape
    return shapes


def lost_config(keys: set[str], metadata: dict[str, str]) -> bool:
    try:
        has_config = isinstance(json.loads(metadata["config"])["transformer"], dict)
    except (ValueError, LookupError, TypeError, RecursionError):
        has_config = False
    return not has_config and any(key.endswith(_NEEDS_CONFIG) for key in keys)


def lost_tensors(keys: set[str]) -> list[str]:
    """A converter takes those of five dimensions out for a later step to put back, which people forget."""
    weights = (key.removesuffix("bias") + "weight" for key in keys if key.endswith(".bias"))
    return sorted(key for key in weights if _FIVE_DIMENSIONS.fullmatch(key) and key not in keys)

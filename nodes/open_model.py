"""What every loader node does: verify the file, then pick its route or hand it to ComfyUI's own loader."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_management
from comfy_api.latest import io

from ..engine.blocks import require_all_blocks
from ..engine.families import QWEN_IMAGE_21, family_of, family_with, kind_of, open_model_file, sealed_kind_of
from ..engine.files.model_files import ModelFiles, find_files
from ..engine.hub.pins import Identity, check_pin, parse_pin
from ..engine.qwen_image21.config import read_config
from ..engine.selection import Choices, parse_choices
from ..kernels.operations import launch_problem
from .any_model.load import open_any_model
from .common import comfyui_loader
from .common.file_changes import Choice, watch
from .common.job_report import SELECTION, identify
from .common.mapped_file import stop_if_overwritten
from .common.messages import offer_pin, show, warn
from .common.progress import progress_bar
from .qwen_image21.load import open_qwen_image21
from .qwen_image21.model import latent_format_for

Opener = Callable[..., Any]  # files, precision, attention -> a MODEL


def _open_pinned(opener: Opener, files: ModelFiles, choices: Choices, pin: str, **comfyui_options: Any) -> Any:
    """ComfyUI calls it too, for a second copy of the model, as on another GPU."""
    stamps = files.stamps()
    model = opener(files, *choices, **comfyui_options)
    files.require_unchanged(stamps)
    if opener is not open_qwen_image21:  # our engine maps no file
        stop_if_overwritten(model, files.weights[0], stamps[0])
    check_pin(files, pin)  # afterwards, so that it covers what was opened; it reads nothing unless a file changed
    model.cached_patcher_init = (_open_pinned, (opener, files, choices, pin))
    return model


def _verify(files: ModelFiles, pin: str | None) -> Identity:
    identity = check_pin(files, pin, progress_bar())
    if identity.doubt:
        warn(identity.doubt)
    return identity


def _stock_can_read(files: ModelFiles) -> bool:
    return not files.is_gguf and not comfyui_loader.why_unreadable(files.name)


def _hand_over(files: ModelFiles, choices: Choices, pin: str, problem: str) -> Any:
    try:
        model = _open_pinned(comfyui_loader.open_with_comfyui, files, choices, pin)
    except Exception as error:
        warn(f"QuickDiT tried ComfyUI's own loader, which cannot open {files.name}: {error.__cause__ or error}")
        return None
    notice = f"QuickDiT handed {files.name} to ComfyUI's own loader, because its kernels cannot run here: {problem}"
    warn(notice)
    model.set_attachments(SELECTION, notice)
    return model


def _open_as_comfyui_does(files: ModelFiles, pin: str | None, attention: str) -> tuple[Any, Identity]:
    """It asks nothing of the kernels, not even whether they can run: that might be what crashes."""
    choices = parse_choices("auto", attention)._replace(precision=comfyui_loader.PRECISION)
    if reason := comfyui_loader.why_unreadable(files.name):
        raise ValueError(reason)
    comfyui_loader.check_contents(files)
    identity = _verify(files, pin)
    model = _open_pinned(comfyui_loader.open_with_comfyui, files, choices, identity.sha256)
    if choices.attention == "8bit":
        warn(comfyui_loader.NO_8BIT)
    return model, identity


def _open_other_model(files: ModelFiles, pin: str | None, choices: Choices, kind: str | None) -> tuple[Any, Identity]:
    """kind: what the file's keys suggest that it is, should ComfyUI not know it either."""
    if kind:
        try:  # before hashing, which takes a minute for a text encoder
            comfyui_loader.open_with_comfyui(files, *choices)
        except ValueError:
            raise ValueError(f"{files.name} is no diffusion model that ComfyUI opens, but {kind}") from None
    identity = _verify(files, pin)
    model = _open_pinned(comfyui_loader.open_with_comfyui, files, choices, identity.sha256)
    cause, advice = "there are no kernels for this model", "For 8-bit attention, add a QuickDiT Attention node."
    if family := family_with(model.model.diffusion_model.state_dict()):  # ComfyUI has renamed its layers
        cause = f"the file has diffusers' names for the layers of {family.name}"
        advice = "For QuickDiT's kernels, use the file that is published for ComfyUI."
    notice = (
        f"QuickDiT handed {files.name} to ComfyUI's own loader, because {cause}. The pin holds, but precision and "
        f"attention have no effect. {advice}"
    )
    warn(notice)
    model.set_attachments(SELECTION, notice)
    return model, identity


def _open_by_family(files: ModelFiles, pin: str | None, choices: Choices) -> tuple[Any, Identity]:
    problem = None if choices.names_precision else launch_problem(comfy.model_management.get_torch_device())
    with open_model_file(files) as checkpoint:
        require_all_blocks(checkpoint)
        checkpoint.attention_hints  # noqa: B018 (names a damaged one, on which ComfyUI would fail with no cause)
        family, is_sealed = family_of(checkpoint), sealed_kind_of(checkpoint)
        if not family and not is_sealed and _stock_can_read(files):
            return _open_other_model(files, pin, choices, kind_of(checkpoint))
        may_hand_over = _stock_can_read(files) and not checkpoint.unmarked_fp8_layers
        if is_sealed or not family:
            family = QWEN_IMAGE_21  # whose reader says what is wrong with the file
        on_our_engine = family is QWEN_IMAGE_21
        opener: Opener = open_qwen_image21 if on_our_engine else partial(open_any_model, family)
        if on_our_engine and (is_sealed or not problem):
            latent_format_for(read_config(checkpoint))  # a wrong file or an old ComfyUI fails before hashing
    identity = _verify(files, pin)
    model = _hand_over(files, choices, identity.sha256, problem) if problem and may_hand_over else None
    if model is None:
        model = _open_pinned(opener, files, choices, identity.sha256)
        is_float = on_our_engine and not model.model.denoiser.selection.precision.QUANTIZES
        if is_float and not choices.names_precision and may_hand_over:  # stock would need less memory
            model = _hand_over(files, choices, identity.sha256, "they fail their self-check") or model
    return model, identity


def load_pinned(choice: Choice, path: Path, precision: str, attention: str, sha256: str) -> io.NodeOutput:
    files, pin = find_files(path), parse_pin(sha256)
    watch(choice, files.paths)
    if comfyui_loader.is_chosen(precision):
        model, identity = _open_as_comfyui_does(files, pin, attention)
    else:
        model, identity = _open_by_family(files, pin, parse_choices(precision, attention))
    report = f"{files.name} is {identity}. SHA-256{', as pinned' if pin else ' to pin'}: {identity.sha256}"
    show(report)
    offer_pin(identity.sha256)
    identify(model, report)
    return io.NodeOutput(model, ui={"text": [report], "sha256": [identity.sha256]})

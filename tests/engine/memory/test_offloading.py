import gc
import math
from dataclasses import dataclass
from itertools import pairwise

import pytest
import torch

from quickdit.engine import load
from quickdit.engine.memory.offloading import OffloadedBlocks
from quickdit.engine.memory.ram import Ram
from quickdit.engine.qwen_image21.config import Config
from quickdit.kernels.common.tensors import Tensors
from quickdit.tests.support.devices import DEVICE, needs_gpu, randn
from quickdit.tests.support.measures import vram_cap
from quickdit.tests.support.random_weights import random_weights

PARTS, SIZE = 32, 1 << 20


@dataclass(frozen=True)
class Part(Tensors):
    name: int
    values: torch.Tensor


class CountingRam(Ram):
    locked, limit = 0, 10 * SIZE

    def page_lock(self, buffer, device):
        if self.locked + buffer.nbytes > self.limit:
            return False
        self.locked += buffer.nbytes
        return super().page_lock(buffer, device)

    def unlock(self, buffer):
        self.locked -= buffer.nbytes
        super().unlock(buffer)


def filled(budget, ram=None):
    blocks = OffloadedBlocks([SIZE] * PARTS, DEVICE, ram or Ram())
    blocks.fit(budget)
    for index in range(PARTS):
        blocks.put(index, Part(index, torch.full((SIZE // 4,), float(index), device=DEVICE)))
    return blocks


def assert_whole(blocks):
    """On a GPU the work lags far behind, so a copy that came too early would show."""
    with blocks.in_order() as parts:
        seen = []
        for part in parts:
            if DEVICE.type == "cuda":
                torch.cuda._sleep(200_000)
            seen.append((part.name, torch.stack(part.values.aminmax())))
    assert [(name, *extremes.tolist()) for name, extremes in seen] == [(i, i, i) for i in range(PARTS)]


@pytest.mark.parametrize("held, staying", [(0, 0), (2.9, 0), (3, 1), (18, 16), (31.9, 29), (32, 32)])
def test_a_budget_holds_what_stays_and_two_slots(held, staying):
    for blocks in (filled(held * SIZE), filled(0), filled(math.inf)):
        blocks.fit(held * SIZE)
        assert (blocks.resident_bytes, blocks.streamed_bytes) == (staying * SIZE, (PARTS - staying) * SIZE)
        assert_whole(blocks)


@pytest.mark.parametrize("streamed", [4, 8, 16])
def test_parts_that_stream_lie_evenly_among_the_rest(streamed):
    blocks = filled((PARTS - streamed + 2) * SIZE)
    waiting = [index for index in range(PARTS) if blocks.fetch(index) is not blocks.fetch(index)]
    assert {after - before for before, after in pairwise(waiting)} == {PARTS // streamed}


def test_an_eviction_in_the_middle_of_a_pass_spoils_nothing():
    blocks = filled(20 * SIZE)
    with blocks.in_order() as parts:
        for index, part in enumerate(parts):
            blocks.fit([0, math.inf][index % 2])
            assert part.values.min() == part.values.max() == index


@needs_gpu
def test_a_refused_page_lock_is_no_error():
    buffer = torch.empty(SIZE, dtype=torch.uint8)
    assert [Ram().page_lock(buffer, DEVICE) for _ in range(2)] == [True, False]  # CUDA refuses to pin it twice
    Ram().unlock(buffer)
    assert_whole(filled(0))


@needs_gpu
def test_no_more_is_page_locked_than_allowed_and_all_is_given_back():
    before, ram = torch.cuda.memory_allocated(), CountingRam()
    blocks = filled(0, ram)
    assert (ram.locked, blocks.is_pageable, torch.cuda.memory_allocated()) == (10 * SIZE, True, before)
    assert_whole(blocks)
    ram.limit = math.inf
    blocks.review_ram()
    assert (ram.locked, blocks.is_pageable) == (PARTS * SIZE, False)
    blocks.fit(20 * SIZE)
    assert ram.locked == blocks.streamed_bytes
    gc.disable()
    del blocks
    gc.enable()
    assert (ram.locked, torch.cuda.memory_allocated()) == (0, before)


@needs_gpu
@pytest.mark.parametrize("gaps", [0, 512], ids=["in one piece", "with gaps"])
def test_under_a_cap_the_engine_streams_by_itself_and_gives_the_same_bits(gaps, saved, caplog):
    """torch keeps small tensors in segments of 2 MiB, so each that stays leaves a gap that holds no weight."""
    path = saved({key: x.cpu() for key, x in random_weights(Config(24, 1536, 4608, 64), False, DEVICE).items()})
    context, reference, latent = randn(1, 9, 64), randn(1, 64, 64, 64), randn(1, 64, 32, 32)

    def velocity():
        model = load(path)
        return model.step(model.prefill(context, (32, 32), [reference]), latent, 0.5)

    expected = velocity()
    _staying = [torch.empty(SIZE // 2, dtype=torch.uint8, device=DEVICE) for _ in range(4 * gaps)][::4]
    with vram_cap(torch.cuda.memory_allocated() / 2**30 + 0.9 + gaps * 1.5 / 1024):
        assert torch.equal(velocity(), expected)
    assert ["short of VRAM" in message for message in caplog.messages] == [True]


def test_a_short_prompts_prefix_does_not_stream_beside_the_weights(saved):
    """Whatever the last block that fits leaves over, on a card that only counts bytes."""
    path = saved({key: x.cpu() for key, x in random_weights(Config(8, 256, 256, 64), False, DEVICE).items()})
    model, context = load(path, "exact"), randn(1, 40, 64)
    weights, empty_prefix, made = model._denoiser.weights, model._denoiser.empty_prefix, []
    model._denoiser.empty_prefix = lambda *sizes: made.append(empty_prefix(*sizes)) or made[-1]
    for tenths in range(1, 11):
        made.clear()
        vram = weights.nbytes - tenths / 10 * weights._sizes[-1]
        model._spare_bytes = lambda tokens, vram=vram: vram - sum(x.resident_bytes for x in (weights, *made))
        key_segments = model.prefill(context, (4, 4))._rows[0].key_segments
        assert weights.streamed_bytes and not key_segments.streamed_bytes
        assert 0 <= model._spare_bytes(0) - weights.slot_bytes < max(weights._sizes)

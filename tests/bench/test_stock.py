"""The benchmark's peer computes the right thing, and a narrow model keeps to the bounds set against it."""

import pytest
import torch

from quickdit.bench.backends import require_cuda_backend
from quickdit.engine import load
from quickdit.engine.qwen_image21.benchmark.stock import Stock
from quickdit.engine.qwen_image21.benchmark.workloads import Job, Workload
from quickdit.engine.qwen_image21.config import Config
from quickdit.tests.support.measures import relative_error
from quickdit.tests.support.oracle import CONTEXT_DIM, diffusers_velocity, fuse_mlp
from quickdit.tests.support.random_weights import quantized_by_kitchen, random_weights, write

CPU = torch.device("cpu")


def test_the_peer_equals_diffusers(oracle):
    stock = Stock(Config(blocks=2, width=256, hidden=768, context_dim=CONTEXT_DIM), fuse_mlp(oracle.state_dict()))
    context, reference, latent = torch.randn(1, 7, CONTEXT_DIM), torch.randn(1, 64, 2, 4), torch.randn(1, 64, 4, 6)
    sigma = torch.tensor([0.3])
    velocity = stock.step(stock.prefill(context, (4, 6), [reference], [3]), latent, sigma)
    assert relative_error(velocity, diffusers_velocity(oracle, latent, sigma, context, [reference], [3])) < 1e-4


@pytest.mark.skipif(torch.cuda.is_available(), reason="the CUDA backend may be active")
def test_a_peer_without_its_cuda_kernels_is_refused():
    with pytest.raises(SystemExit, match="would run int8_linear on its"):
        require_cuda_backend()


@pytest.mark.parametrize("outliers", [False, True])
def test_int8_errs_little_more_than_stock(outliers, tmp_path):
    config = Config(blocks=4, width=512, hidden=1536, context_dim=64)
    weights, job = random_weights(config, outliers, CPU), Job(Workload("small", 12, 1, text=20), config, CPU)
    path = write(weights, tmp_path / "random.safetensors")
    expected = job.run(load(path, "exact", device=CPU))
    stock = relative_error(job.run(Stock(config, quantized_by_kitchen(weights))), expected)
    for attention, bound in {"exact": 1.1, "8bit": 1.35}.items():
        assert relative_error(job.run(load(path, "int8", attention, CPU, torch.bfloat16)), expected) <= bound * stock

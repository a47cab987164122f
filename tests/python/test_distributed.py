import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from indexattn.integrations import distributed  # noqa: E402
from indexattn.integrations.distributed import Shard  # noqa: E402

EXAMPLE = Path(__file__).parents[2] / "examples/python/sharded_context.py"


def torchrun(processes, *flags):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, *loopback, EXAMPLE, "--context=1500", "-k=200", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("selection equal") == 3 * processes


@pytest.mark.parametrize("processes", [2, 4])
def test_gloo_ranks_agree_with_one_process(processes):
    torchrun(processes)


def test_nccl_ranks_agree_with_one_process(gpu):
    torchrun(min(torch.cuda.device_count(), 2), "--device=cuda")


def test_every_position_has_one_owner():
    positions, owners = torch.arange(-2, 50), 0
    for rank in range(3):
        shard = Shard(page_size=4, rank=rank, world_size=3)
        local = shard.local_positions(positions)
        mine = local >= 0
        owners += mine.int()
        assert local[mine].tolist() == list(range(mine.sum()))
        assert torch.equal(shard.global_positions(local), positions.masked_fill(~mine, -1))
        assert torch.equal(shard.local_lens(positions + 1), mine.cumsum(0))
    assert owners.tolist() == [0, 0] + [1] * 50


@pytest.mark.usefixtures("torch_device")
@pytest.mark.parametrize(("requests", "pages"), [(0, 0), (1, 0), (1, 2)])
def test_a_step_with_no_rows_gives_empty_results_and_exchanges_nothing(requests, pages):
    shard, none = Shard(page_size=4, rank=1, world_size=3), torch.zeros(0, dtype=torch.int32)
    where = {"page_table": torch.zeros(requests, pages, dtype=torch.int32), "row_requests": none}
    assert shard.slots(none, **where).shape == (0,)
    indices = distributed.index_select(
        shard,
        torch.zeros(0, 4, 32, dtype=torch.uint8),
        weights=torch.zeros(0, 4),
        row_lens=none,
        cache=torch.zeros(pages, 4 * 36, dtype=torch.uint8),
        k=5,
        **where,
    )
    query, cache = torch.zeros(0, 2, 16), torch.zeros(4 * pages, 16)
    out, lse = distributed.sparse_attention(
        shard, query, cache=cache, indices=indices, scale=1.0, value_dim=8, **where
    )
    assert (indices.shape, out.shape, lse.shape) == ((0, 5), (0, 2, 8), (0, 2))

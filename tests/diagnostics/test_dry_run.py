import pytest
import torch

from mpcore import ParallelState, forward_backward, load_config
from mpcore.cli import main
from mpcore.diagnostics import tracing
from mpcore.diagnostics.dry_run import dry_run
from mpcore.diagnostics.meters import MemoryMeter, recorded_traffic
from mpcore.diagnostics.tracing import trace
from mpcore.kernels import Kernels
from mpcore.training.assembly import create_model, create_optimizer
from tests.diagnostics.helpers import CONFIGS, config_of
from tests.harness import settled_collectives

MODEL = {"num_layers": 3, "hidden_size": 64, "num_attention_heads": 4, "num_query_groups": 2, "vocab_size": 64}
INTENDED_GPUS = {"gpt_tiny": 1, "gpt_1b_gqa": 8, "gpt_8b_gqa": 1, "gpt_8b_long": 8, "gpt_70b_gqa": 16, "moe_8x7b": 16}


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_config_fits_at_its_intended_size(path, capsys):
    pytest.importorskip("triton")
    config = load_config(path, ["data.train=missing"])
    traces = dry_run(config, INTENDED_GPUS[path.stem], "h100")
    assert sum(rank.layers for rank in traces) == config.model.num_layers
    assert all(0 < rank.state_bytes < rank.peak_bytes < 78 * 2**30 for rank in traces)
    assert ("balanced routing" in capsys.readouterr().out) == bool(config.model.moe)


def test_the_meter_counts_storages_while_they_live():
    earlier = torch.zeros(1000)
    with MemoryMeter() as meter:
        earlier[10:].add_(1)
        kept = (torch.ones(100) * 2)[:1]
        assert (meter.held, meter.peak) == (400, 800)
        del kept
    assert (meter.held, meter.peak) == (0, 800)


def _real_step(config):
    state = ParallelState.create(**dict(config.parallel), device="cpu")
    with settled_collectives(), MemoryMeter() as meter:
        model = create_model(config, state, Kernels(), initialize=False)
        optimizer = create_optimizer(config, model)
        with recorded_traffic(state) as traffic:
            tokens = torch.randint(64, (config.train.global_batch_size // state.dp.size, config.train.seq_length))
            forward_backward(model, tokens, tokens, optimizer, equal_rows=True)
            optimizer.step()
    return meter.peak, traffic


@pytest.mark.parametrize(
    "layout",
    [
        {"pp": 2, "tp": 2, "schedule": "zero_bubble"},
        {"pp": 2, "virtual_stages": 2},
        {"cp": 2, "shard_parameters": True},
    ],
    ids=str,
)
def test_it_reports_what_real_ranks_hold_and_send(ranks, layout):
    config = config_of(MODEL, layout, seq_length=256, global_batch_size=14, precision="fp32")
    real = ranks(4, _real_step, config)
    for pp_rank in range(config.parallel.pp):
        traced, (peak, traffic) = trace(config, 4, pp_rank), real[2 * pp_rank]
        assert traced.traffic == traffic
        assert traced.peak_bytes == pytest.approx(peak, rel=0.05)


@pytest.mark.parametrize(
    ("moe", "layout", "options"),
    [
        (None, {"pp": 4}, {}),
        (None, {"pp": 2, "virtual_stages": 2, "schedule": "zero_bubble"}, {"precision": "fp8"}),
        ({"num_experts": 2}, {"ep": 2, "shard_parameters": True}, {"recompute": "full"}),
    ],
    ids=str,
)
def test_a_few_micro_batches_tell_the_whole_step(monkeypatch, moe, layout, options):
    model = MODEL | {"num_layers": 4 if "pp" in layout else 2, "moe": moe}
    dp = 4 // layout.get("pp", 1)
    config = config_of(model, layout, {"document_mask": True}, seq_length=64, global_batch_size=12 * dp, **options)
    few = trace(config, 4, 0)
    monkeypatch.setattr(tracing, "_enough", lambda state, count: count)
    whole = trace(config, 4, 0)
    assert few.traced_micro_batches < whole.traced_micro_batches == 12
    assert (few.traffic, few.state_bytes) == (whole.traffic, whole.state_bytes)
    # Only the other rows' tokens, in three copies, and their masks and losses are missing.
    assert 0 <= whole.peak_bytes - few.peak_bytes <= (12 - few.traced_micro_batches) * 64 * 27


def test_offloaded_state_is_counted_on_the_host():
    resident, offloaded = (trace(config_of(MODEL, {}, optimizer={"offload": on}), 1, 0) for on in (False, True))
    assert resident.host_bytes == 0 and offloaded.state_bytes + offloaded.host_bytes == resident.state_bytes
    assert offloaded.host_bytes / resident.state_bytes == pytest.approx(10 / 16, rel=1e-3)


def run(*arguments):
    with pytest.raises(SystemExit) as end:
        main(["train", "--config", str(CONFIGS / "gpt_tiny.yaml"), *arguments])
    return end.value.code


def test_the_command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert run("--dry-run", "--nproc", "1024", "parallel.tp=2") == 0
    output = capsys.readouterr().out
    assert "DP 512 (parallel.tp=2" in output and "Traced the CPU path" in output and "reduce_scatter" in output
    assert not any(tmp_path.iterdir())
    assert "does not fit" in run("--dry-run", "--device", "cpu,memory=0.01")
    assert "host memory" in run("--dry-run", "--device", "h100,host_memory=0.001", "optimizer.offload=true")
    assert "multiple of 2 ranks" in run("--dry-run", "--nproc", "3", "parallel.tp=2")
    assert "is for --dry-run" in run("--device", "h100")

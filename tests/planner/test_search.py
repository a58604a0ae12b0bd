import json
import math
import re
import subprocess
import sys
from itertools import product

import pytest
import torch

from mpcore import GPT, ParallelState, load_config, planner
from mpcore.cli import main
from mpcore.config import ParallelConfig, write_config
from mpcore.config.device import data_sheet
from mpcore.errors import ConfigError, JobError
from mpcore.planner import traffic
from mpcore.planner.devices import GIB
from mpcore.planner.layout import Candidate, Layout, pins
from mpcore.planner.memory import every_rank, fits, fullest
from mpcore.planner.timing import Clock
from tests.planner.test_predictions import CONFIGS

LLAMA_405B = [
    *("model.num_layers=126", "model.hidden_size=16384", "model.ffn_hidden_size=53248"),
    *("model.num_attention_heads=128", "train.global_batch_size=2048"),
]


def shipped(*overrides, name="gpt_8b_gqa"):
    return load_config(CONFIGS / f"{name}.yaml", overrides)


def advised(message):
    return re.findall(r"\w+\.\w+=\w+", message)


@pytest.mark.parametrize(("name", "parameters"), [("gpt_1b_gqa", 1_235_814_400), ("gpt_8b_gqa", 8_030_261_248)])
def test_shipped_configs_have_the_published_parameter_counts(name, parameters):
    model = GPT(shipped(name=name).model, ParallelState.unconnected(ParallelConfig(), 1, 0, torch.device("meta")))
    assert sum(math.prod(shard.global_shape) for shard in model.sharded_state_dict().values()) == parameters


@pytest.mark.parametrize("world_size", [1, 3, 8, 512])
def test_8b_is_planned_for_any_number_of_h100s_and_only_its_layout_changes(world_size):
    config = shipped()
    resolved = planner.resolve(config, world_size, "h100")
    assert fullest(Candidate.of(resolved, world_size, "h100")).total < 74 * GIB
    assert not resolved.parallel.auto and planner.resolve(resolved, world_size, "h100") is resolved
    assert world_size == 3 or resolved.optimizer.offload == (world_size == 1)
    chosen = {"parallel": True, "train": {"micro_batch_size", "recompute"}, "optimizer": {"offload"}}
    assert resolved.model_dump(exclude=chosen) == config.model_dump(exclude=chosen)


def test_one_h100_needs_host_memory_and_is_told_when_saves_will_wait(capsys):
    with pytest.raises(JobError, match=r"(?s)more host memory, for 74\.8 GiB.*2 x H100"):
        planner.resolve(shipped(), 1, "h100,host_memory=64")
    with pytest.raises(JobError, match="host memory"):
        planner.check_fits(shipped("parallel.auto=false", "optimizer.offload=true"), 1, "h100,host_memory=64")
    for host_memory, waits in ((128, True), (256, False)):
        arguments = ["--config", f"{CONFIGS}/gpt_8b_gqa.yaml", "--gpus=1", f"--device=h100,host_memory={host_memory}"]
        with pytest.raises(SystemExit, match="0"):
            main(["plan", *arguments])
        assert ("snapshot (89.7 GiB a rank) will not fit" in capsys.readouterr().out) == waits


def test_offload_is_chosen_only_for_a_clear_gain():
    for world_size, offloads in ((16, True), (32, False)):
        free, never = (
            planner.plan(shipped(*pin, name="gpt_70b_gqa"), world_size, "h100", count=1)[0]
            for pin in ([], ["optimizer.offload=false"])
        )
        assert free.run.layout.offload == offloads == (never.step_time_s > 1.05 * free.step_time_s)


def test_405b_gets_the_layout_that_it_was_trained_with():
    """The Llama 3 paper's Table 4 has TP 8, PP 16 and DP 128 for 16,384 H100s, at 41% MFU."""
    plans = planner.plan(shipped(*LLAMA_405B), 16384, "h100")
    assert (8, 16, 1, 1) in [plan.run.layout[:4] for plan in plans[:3]]
    assert 0.37 < plans[0].mfu < 0.47
    assert [plan.step_time_s for plan in plans] == sorted(plan.step_time_s for plan in plans)


@pytest.mark.parametrize("device", ["h100", "a100,memory=39", "h100,per_host=2"])
def test_no_layout_that_fits_is_faster_than_the_plan(device):
    """Parameters are sharded only where they must be."""
    config = shipped("model.num_layers=8", "train.global_batch_size=8", "optimizer.offload=false")
    job, times = Candidate.of(config, 4, device), []

    def fitting(run):
        return all(fits(run, memory) for memory in every_rank(run))

    choices = {
        **dict.fromkeys(["tp", "pp", "cp", "micro_batch_size"], (1, 2, 4)),
        "shard_parameters": (False, True),
        "virtual_stages": (1, 2),
        "schedule": ("1f1b", "zero_bubble"),
        "recompute": ("none", "selective", "full"),
    }
    for values in product(*choices.values()):
        run = job.changed(**dict(zip(choices, values, strict=True)))
        if math.prod(run.layout[:3]) > 4 or not fitting(run):
            continue
        if not (run.layout.shard_parameters and fitting(run.changed(shard_parameters=False))):
            times.append(Clock(run).step())
    assert planner.plan(config, 4, device)[0].step_time_s <= min(times)


@pytest.mark.parametrize(
    "pin",
    [
        *("parallel.tp=1", "parallel.tp=8", "parallel.pp=4", "parallel.cp=2", "parallel.schedule=zero_bubble"),
        *("parallel.shard_parameters=false", "parallel.shard_group_size=4", "parallel.sequence_parallel=false"),
        *("train.micro_batch_size=1", "train.micro_batch_size=3", "train.recompute=full", "optimizer.offload=true"),
    ],
)
def test_a_key_that_is_set_is_kept_even_at_its_default(pin):
    config = shipped(pin)
    ((key, value),) = pins(config.model_copy(deep=True)).items()
    assert {getattr(plan.run.layout, key) for plan in planner.plan(config, 8, "h100")} == {value}


def test_a_layout_has_every_key_of_the_parallel_section_and_the_configs_defaults():
    assert set(Layout._fields) >= ParallelConfig.model_fields.keys() - {"auto"}
    assert Layout.of(shipped()) == Layout()


def test_the_resolved_config_file_repeats_its_layout_and_can_be_freed_again(tmp_path):
    resolved = planner.resolve(shipped(), 8, "h100")
    write_config(resolved, tmp_path / "config.yaml")
    assert planner.resolve(load_config(tmp_path / "config.yaml"), 16, "b200") == resolved
    freed = ["parallel=auto", "train.micro_batch_size=null", "train.recompute=null", "optimizer.offload=null"]
    assert pins(load_config(tmp_path / "config.yaml", freed)) == {}


def test_the_commands_overrides_give_the_plans_that_it_lists(capsys):
    arguments = ["plan", "--config", f"{CONFIGS}/moe_8x7b.yaml", "--gpus", "32", "--device", "h200"]
    outputs = []
    for extra in ([], ["--json"]):
        with pytest.raises(SystemExit, match="0"):
            main(arguments + extra)
        outputs.append(capsys.readouterr().out)
    lines, plans = outputs[0].splitlines()[-5:], json.loads(outputs[1])
    for line, plan in zip(lines, plans, strict=True):
        for overrides in (advised(line), [f"{key}={value}" for key, value in plan["overrides"].items()]):
            run = Candidate.of(planner.resolve(shipped(*overrides, name="moe_8x7b"), 32, "h200"), 32, "h200")
            assert (fullest(run).total, Clock(run).step()) == (plan["memory_bytes"], plan["step_time_s"])


def test_a_layout_that_is_too_large_is_refused_with_one_that_fits():
    own = ["parallel.auto=false", "train.micro_batch_size=8"]
    with pytest.raises(JobError, match=r"needs 2\d\d\.\d GiB") as refusal:
        planner.check_fits(shipped(*own), 8, "h100")
    planner.check_fits(shipped(*own, *advised(str(refusal.value))), 8, "h100")


def test_advice_frees_the_keys_that_are_in_its_way():
    own = ["model.num_layers=120", "train.micro_batch_size=64", "train.recompute=none"]
    with pytest.raises(JobError) as refusal:
        planner.plan(shipped(*own), 1, "h100")
    ranks, words = re.search(r"\n  (\d+) x H100.*, with (.*);", str(refusal.value)).groups()
    assert planner.plan(shipped(*own, *words.split()), int(ranks), "h100", count=1)


def test_a_sequence_that_is_far_too_long_is_told_a_length_that_fits():
    with pytest.raises(JobError) as refusal:
        planner.plan(shipped("train.seq_length=8388608"), 1, "h100")
    (shorter,) = advised(str(refusal.value))
    assert planner.plan(shipped(shorter), 1, "h100", count=1)


def test_cp_goes_beyond_the_heads_only_where_nothing_else_fits():
    model = ["model.num_attention_heads=2", "model.num_query_groups=2", "model.head_size=128"]
    short, long = (
        planner.plan(shipped(*model, "train.global_batch_size=1", f"train.seq_length={length}"), 16, "h100")[0].run
        for length in (1 << 13, 1 << 21)
    )
    assert short.layout.tp * short.layout.cp <= 2 < long.layout.tp * long.layout.cp


def test_the_tables_may_get_ranks_of_their_own():
    config = shipped("model.num_layers=1", "optimizer.offload=false")
    assert planner.plan(config, 3, "h100,memory=14")[0].run.stage_layers == (0, 1, 0)


def test_fp8_is_refused_where_the_trainer_would_refuse_it():
    for function, own in ((planner.plan, []), (planner.check_fits, ["parallel.auto=false", "parallel.tp=8"])):
        with pytest.raises(ConfigError, match="A100 cannot multiply in FP8"):
            function(shipped("train.precision=fp8", *own), 8, "a100")


def test_the_traffic_of_a_long_step_is_scaled_from_a_shorter_one(monkeypatch):
    config = shipped("model.num_layers=8", "train.global_batch_size=1001")
    run = Candidate.of(config, 4, "h100").changed(pp=2, virtual_stages=2, shard_parameters=True)
    scaled = traffic.step_traffic(run)
    monkeypatch.setattr(traffic, "_MOST_ROUNDS", 1000)
    assert scaled == pytest.approx(traffic.step_traffic(run), rel=0.01)


def test_a_cluster_that_is_too_small_is_told_one_that_is_enough():
    with pytest.raises(JobError, match=r"would take 6,047\.7 GiB") as refusal:
        planner.plan(shipped(*LLAMA_405B), 8, "h100")
    enough = int(re.search(r"\n  (\d+) x H100", str(refusal.value))[1])
    assert planner.plan(shipped(*LLAMA_405B), enough, "h100", count=1)
    with pytest.raises(JobError):
        planner.plan(shipped(*LLAMA_405B), enough // 2, "h100")


@pytest.mark.parametrize("own", [[], ["parallel.auto=false", "parallel.tp=2"]])
def test_advice_after_running_out_of_memory_needs_clearly_less(own):
    def need(*overrides):
        return fullest(Candidate.of(planner.resolve(shipped(*overrides), 8, "h100"), 8, "h100")).total

    assert need(*own, *advised(planner.advice_after_out_of_memory(shipped(*own), 8, "h100"))) <= 0.85 * need(*own)


def test_evaluation_needs_no_room_for_the_optimizer():
    assert Layout.of(planner.resolve(shipped(), 1, "memory=24,tflops=165", training=False)).offload is False
    with pytest.raises(JobError):
        planner.resolve(shipped(), 1, "memory=24,tflops=165")


@pytest.mark.parametrize(
    ("device", "message"),
    [("h10", "choose from a100"), ("memory=40", "tflops: required"), ("h100,memory=-1", "memory: .* greater than 0")],
)
def test_a_mistake_in_the_device_is_named(device, message):
    with pytest.raises(ConfigError, match=message):
        planner.describe(device, 1)


def test_data_sheets_go_by_cudas_names():
    links = {"NVIDIA A100-SXM4-40GB": 300, "NVIDIA A100-PCIE-40GB": 25, "NVIDIA A100 80GB PCIe": 25}
    assert {name: data_sheet(name).link for name in links} == links
    assert data_sheet("NVIDIA RTX A1000") is None


def test_mistakes_are_reported_before_torch_is_imported():
    code = """
import sys
from mpcore.cli import main
for command, ranks in (("plan", "--gpus=3"), ("check", "--nproc=3")):
    for mistake, message in (("parallel.tp=2", "multiple of 2"), ("--device=h10", "not a known device")):
        try:
            main([command, "--config=gpt_8b_gqa", ranks, mistake])
        except SystemExit as end:
            assert message in end.code and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=CONFIGS.parent)

"""`parallel: auto` on real ranks."""

from unittest import mock

import pytest
import torch.distributed as dist

from mpcore import load_config, parallelize
from mpcore.planner.layout import Layout
from mpcore.training import commands
from tests.training.runs import config_for, metrics, train

AUTO = ["parallel=auto", "train.micro_batch_size=null"]
WIDE = ["model.hidden_size=512", "model.num_layers=2", "train.seq_length=2048", "train.global_batch_size=16"]


def layout_given(folder, host_bytes_by_rank):
    with (
        mock.patch("mpcore.planner.devices.total_memory", return_value=host_bytes_by_rank[dist.get_rank()]),
        mock.patch("torch.cuda.is_available", return_value=False),
    ):
        config, model, _ = parallelize(config_for(folder, *AUTO, *WIDE), initialize=False)
    assert model.state.layout == config.parallel
    return Layout.of(config)


def test_all_ranks_plan_for_the_one_with_the_least_memory(ranks, tmp_path):
    small, large = 3 << 29, 64 << 30
    mixed, tight, roomy = (
        ranks(2, layout_given, tmp_path, sizes) for sizes in ([large, small], [small] * 2, [large] * 2)
    )
    assert mixed == tight == [tight[0]] * 2 and tight != roomy


def test_a_run_restarted_on_other_ranks_plans_again_and_goes_on_as_one_process_would(ranks, tmp_path, capsys):
    train(tmp_path / "plain")
    ranks(2, train, tmp_path / "auto", *AUTO, "parallel.tp=2", "train.steps=3")
    written = load_config(tmp_path / "auto/config.yaml")
    assert (written.parallel.auto, written.parallel.tp, written.train.micro_batch_size > 1) == (False, 2, True)
    ranks(3, train, tmp_path / "auto", *AUTO)
    for ours, theirs in zip(
        *(metrics(tmp_path / name, "loss", "grad_norm") for name in ("auto", "plain")), strict=True
    ):
        assert ours == pytest.approx(theirs, rel=1e-5)

    capsys.readouterr()
    assert commands.evaluate(config_for(tmp_path / "auto", *AUTO), 1) == 0
    printed, expected = capsys.readouterr().out, metrics(tmp_path / "plain")[-1]["valid_loss"]
    assert "Planned for 1" in printed
    assert float(printed.split("loss ")[1].split(",")[0]) == pytest.approx(expected, rel=1e-5)

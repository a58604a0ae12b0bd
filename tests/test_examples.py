import math
import os
import subprocess
import sys
from pathlib import Path

import torch

from examples import custom_loop, custom_model, fsdp2_checkpoints
from mpcore import dist_checkpointing as dc


def test_the_custom_loop_beats_guessing_within_20_steps(ranks):
    assert all(loss < math.log(10) / 2 for loss in ranks(8, custom_loop.main, steps=20))


def test_the_custom_model_learns_and_resumes_under_another_layout(ranks, tmp_path):
    (step, first), *_ = ranks(4, custom_model.main, tmp_path, 2)
    assert step == 30 and first < 0.2
    (step, second), *_ = ranks(3, custom_model.main, tmp_path, 1, steps=1)
    assert step == 31 and second < 0.2


def test_fsdp2_resumes_on_other_ranks_as_if_unbroken(ranks, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(Path(__file__).parents[1])}
    script = [fsdp2_checkpoints.__file__, tmp_path / "broken"]
    subprocess.run([*torchrun, "--nproc-per-node=2", *script], env=environment, check=True)
    ranks(3, fsdp2_checkpoints.main, tmp_path / "broken", "cpu")
    ranks(1, fsdp2_checkpoints.main, tmp_path / "whole", "cpu", steps=20)
    torch.testing.assert_close(*(dc.load_plain_tensors(tmp_path / name) for name in ("broken", "whole")))

"""The commands as users run them, each in a process of its own."""

import os
import re
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from mpcore import dist_checkpointing as dc
from tests.training.runs import CONFIG, SMALL, metrics

ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
TRAIN = [str(CONFIG.parents[1] / "train_gpt.py"), "--config", str(CONFIG), *SMALL]
ENDLESS = ["train.steps=1000000", "checkpoint.every=1000000", "train.eval_every=0"]


def python(*arguments, env=ON_CPU):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, check=False)


@pytest.fixture
def running(tmp_path):
    """Starts an endless run, and returns its launcher and its ranks once steps are under way."""
    started = []

    def start(*arguments):
        command = [sys.executable, *TRAIN, f"output_dir={tmp_path}", *ENDLESS, *arguments]
        launcher = psutil.Popen(command, env=ON_CPU, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        started.append(launcher)
        log, deadline = tmp_path / "metrics.jsonl", time.monotonic() + 300
        while not (log.exists() and log.stat().st_size):
            assert launcher.poll() is None and time.monotonic() < deadline, launcher.communicate()
            time.sleep(0.05)
        ranks = [child for child in launcher.children() if "spawn_main" in " ".join(child.cmdline())]
        started.extend(ranks)
        return launcher, sorted(ranks, key=lambda rank: rank.pid)

    yield start
    left = [p for p in psutil.wait_procs(started, timeout=10)[1] if p.status() != psutil.STATUS_ZOMBIE]
    for process in left:
        process.kill()
    assert not left


def test_train_resume_under_torchrun_evaluate_and_generate(tmp_path):
    output = f"output_dir={tmp_path}/[red]my run"
    first = python(*TRAIN, output, "parallel.tp=2", "train.steps=3")
    assert (first.returncode, first.stderr) == (0, "")
    assert all(text in first.stdout for text in ("TP 2 x PP 1 x DP 1", "the demo", "epochs", "[red]my run", "MFU"))

    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    second = python(*torchrun, *TRAIN, output)
    assert second.returncode == 0, second.stderr
    assert second.stdout.count("Resuming after step 3") == 1 and "DP 2" in second.stdout
    lines = metrics(tmp_path / "[red]my run")
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]

    evaluation = python("-m", "mpcore", "evaluate", *TRAIN[1:], output)
    assert float(re.search(r"loss ([\d.]+)", evaluation.stdout)[1]) == pytest.approx(lines[-1]["valid_loss"], rel=1e-5)
    text = python("-m", "mpcore", "generate", tmp_path / "[red]my run", "--prompt", "def ", "--temperature", 0)
    assert text.returncode == 0 and text.stdout.startswith("def ") and len(text.stdout) > 5, text.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["parallel.tp=3"], "Sizes that work: 1, 2, 4"),
        (["--nproc", 2, "data.train=/no/such/corpus"], "/no/such/corpus"),
        (["--nproc", 2, "model.hidden_size=1e6", "model.ffn_hidden_size=1e6"], "GiB of memory"),
    ],
)
def test_a_mistake_gets_one_message_before_any_rank_starts(tmp_path, arguments, message):
    result = python(*TRAIN, f"output_dir={tmp_path}/run", *arguments)
    assert (result.returncode, result.stdout, result.stderr.count("Error")) == (1, "", 1), result.stderr
    assert result.stderr.startswith("Error: ")
    assert message in result.stderr and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--help", "Usage"),
        ("train --config gpt_tiny parallel.pp=2 --nproc 3", "needs a multiple of 2 ranks"),
        ("train --config gpt_tiny --dry-run --device h1000", "not a known device"),
        ("train --config gpt_tiny train.init_from=/a model=null model.num_layres=1", "model.num_layers?"),
        ("evaluate --config gpt_tiny train.init_from=/a parallel.tp=two", "parallel.tp"),
        ("check --config gpt_tiny train.resume_from=/a optimizer.min_lr=1", "is above lr"),
        ("plan --config gpt_tiny --gpus 8 train.init_from=/a train.stpes=1", "train.steps?"),
        ("quantize --config gpt_tiny --output /a train.init_from=/a data=null", "data: required"),
    ],
)
def test_help_and_config_errors_do_not_import_torch(line, message):
    result = python("-X", "importtime", "-m", "mpcore", *line.split())
    assert message in result.stdout + result.stderr and not re.search(r"\| +torch\b", result.stderr)


def test_a_reader_that_goes_away_costs_no_steps(running, tmp_path):
    launcher, _ = running("train.eval_every=5")
    launcher.stdout.close()
    assert (launcher.stderr.read(), launcher.wait(120)) == ("", 0)
    assert dc.find_latest(tmp_path).endswith(f"step_{metrics(tmp_path)[-1]['step']:08d}")


def test_an_error_on_one_rank_is_reported_once(tmp_path):
    (tmp_path / "file").touch()
    result = python(*TRAIN, f"output_dir={tmp_path}/file/run", "--nproc", 2)
    assert result.returncode == 1
    assert result.stderr.count("Error") == 1 and "Not a directory" in result.stderr, result.stderr


@pytest.mark.parametrize(("number", "target"), [(signal.SIGTERM, None), (signal.SIGINT, None), (signal.SIGTERM, 1)])
def test_a_signal_saves_and_stops(running, tmp_path, number, target):
    """The launcher passes each on as SIGUSR1."""
    launcher, ranks = running("--nproc", "2")
    (launcher if target is None else ranks[target]).send_signal(number)
    _, errors = launcher.communicate(timeout=120)
    assert (launcher.returncode, errors) == (0, "")
    assert dc.find_latest(tmp_path).endswith(f"step_{metrics(tmp_path)[-1]['step']:08d}")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stalled_rank_ends_the_job_and_is_named(running, number):
    launcher, ranks = running("--nproc", "3" if number == signal.SIGKILL else "2", "train.timeout_s=6")
    ranks[1].send_signal(number)
    _, errors = launcher.communicate(timeout=120)
    assert launcher.returncode == 1 and "Traceback" not in errors
    assert "rank 1: dead or frozen" in errors and "waiting in a collective" in errors, errors


def test_ranks_may_open_many_sockets_and_do_not_outlive_a_killed_launcher(running, request):
    _, most = limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits))
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, most), most))
    launcher, ranks = running("--nproc", "2")
    allowed = [rank.rlimit(resource.RLIMIT_NOFILE)[0] for rank in ranks]
    launcher.kill()
    launcher.communicate(timeout=120)  # returns once every rank has closed its output
    assert allowed == [most] * 2


def test_a_missing_compiler_is_named(tmp_path):
    environment = ON_CPU | {"CXX": "/no/such/compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    result = python(*TRAIN, f"output_dir={tmp_path}", "train.compile=true", env=environment)
    assert result.returncode == 1 and "train.compile=false" in result.stderr and "Traceback" not in result.stderr


def test_srun_tasks_join_one_job(tmp_path, port):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_JOB_ID": "7"}
    step |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}

    def task(rank):
        return python(
            *TRAIN, f"output_dir={tmp_path}", env=ON_CPU | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}
        )

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(task, "01")
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), first.stderr + second.stderr
    assert "DP 2" in first.stdout and len(metrics(tmp_path)) == 6


def test_kills_at_random_moments_lose_nothing():
    result = python(CONFIG.parents[1] / "scripts/kill_while_saving.py", 2)
    assert result.returncode == 0 and "equals an unbroken one" in result.stdout, result.stderr

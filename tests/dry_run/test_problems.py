"""A dry run finds each kind of problem, all at once, and changes nothing."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from dry_running import dry, problems
from job_files import EXAMPLES
from launching import SMALL, Job, train

from megatron_ext import cli
from megatron_ext.dry_run.request import gpus_per_node, warning_seconds

slow = pytest.mark.slow


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_a_resume_is_read_and_left_alone_and_damage_shows_with_the_rest(tmp_path, corpus):
    run, data = tmp_path / "run", shutil.copytree(corpus, tmp_path / "corpus")
    train(run, "--num-layers 1 --exit-interval 1", corpus=data)
    flags = f"{SMALL} --num-layers 1 --corpus {data} --run-dir {run}"
    before = files(tmp_path)
    figures = dry(f"{flags} --data-cache-path {tmp_path / 'index'}", warning_seconds=600)
    assert figures["fits"] and not problems(figures) and files(tmp_path) == before
    assert "resumes at step 1" in " ".join(figures["notes"])

    flip_a_bit(next(run.glob("checkpoints/*/*.distcp")))
    flip_a_bit(data / "corpus.bin")
    (run / "STOP").touch()
    figures = dry(f"{flags} --lerning-rate 1 --fp16 --bf16")
    found = problems(figures)
    assert found.keys() == {"flags", "corpus", "checkpoint", "folder"} and not figures["fits"]
    assert "unknown flag --lerning-rate" in found["flags"] and "choose one of" in found["flags"]
    assert "damaged" in found["corpus"] and "damaged" in found["checkpoint"]


def test_memory_disk_and_warning_time_show_together(tmp_path):
    flags = f"""--preset gpt3-6.7b --num-layers 2 --mock-data --fp16 --micro-batch-size 128
        --save-interval 1 --run-dir {tmp_path}"""
    figures = dry(flags, "v100-32gb-x4", warning_seconds=5)
    found = problems(figures)
    assert found.keys() == {"memory", "disk", "warning"}
    assert not figures["fits"] and figures["peak_gib"] > 32
    assert "a smaller --micro-batch-size" in found["memory"]
    assert "--keep-checkpoints" in found["disk"] and "--signal=B:USR1@" in found["warning"]


@pytest.mark.parametrize(
    ("flags", "kind", "message"),
    [
        ("--bf16", "flags", "--bf16 needs an A100"),
        ("TP 3", "flags", "must divide the 4 attention heads"),
        ("--engine deepspeed", "simulation", "cannot simulate --engine deepspeed"),
        ("--architecture encoder-decoder PP 2", "simulation", "encoder-decoder in a pipeline"),
        ("--attention-kernel flex", "flags", "a simulated GPU has no FlexAttention"),
        ("--pretrained-checkpoint nowhere", "checkpoint", "nowhere"),
    ],
)
def test_what_cannot_run_is_named(tmp_path, flags, kind, message):
    found = problems(dry(f"--mock-data --run-dir {tmp_path} {flags}", "v100-32gb-x4", per_node=2))
    assert found.keys() == {kind} and message in found[kind]


def check_builds():
    import torch

    from megatron_ext.dry_run.problems import Problems, check_build
    from megatron_ext.ops import native
    from megatron_ext.simulation.gpu import MODELS

    def messages(gpu, torch_targets, built):
        torch.version.cuda, torch._C._cuda_getArchFlags = "12.8", lambda: torch_targets
        native.cuda_architectures, found = lambda: built, Problems()
        check_build(found, MODELS[gpu])
        return "".join(problem.message for problem in found.problems)

    assert not messages("V100", "sm_70 sm_90", (70, 90))
    assert "has no code for the V100" in messages("V100", "sm_75 sm_90", (70, 90))
    assert "make TORCH=2.10.0" in messages("V100", "sm_75 sm_90", (70, 90))
    assert "not for the H100" in messages("H100", "sm_90", ())


def test_a_build_without_code_for_the_clusters_gpu_is_a_problem():
    Job(check_builds).wait().check()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("#SBATCH --signal=B:USR1@900\n", 900),
        ("#SBATCH --requeue --signal 'B:USR1@30'  # --signal=B:USR1@9\r\n", 30),
        ("#SBATCH --signal=B:USR1\n", 60),
        ("##SBATCH --signal=B:USR1@900\n", 0),
    ],
)
def test_the_warning_time_is_read_as_slurm_reads_it(tmp_path, text, seconds):
    (tmp_path / "job").write_bytes(f"#!/bin/bash\n{text}".encode())
    assert warning_seconds(tmp_path / "job") == seconds


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--dry-run", "needs the machines"),
        ("--dry-run --cluster nowhere --nodes 1", "neither a file nor"),
        ("--dry-run --cluster v100-32gb-x4 --nodes 1 --script own.py", "cannot simulate --script"),
        ("--dry-run --cluster v100-32gb-x4 --nodes 1 --nproc-per-node 0", "takes 0 GPUs"),
        ("--nodes 2", "needs --dry-run"),
    ],
)
def test_the_command_refuses_what_it_cannot_ask(capsys, words, message):
    assert cli.main(["launch", *words.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("option", "gpus"),
    [
        ("--gres=gpu:4", 4),
        ("--gres=gpu:v100:2,tmp:9", 2),
        ("--gpus-per-node a100:8", 8),
        ("-N2", None),
    ],
)
def test_the_jobs_own_gpus_count(tmp_path, option, gpus):
    (tmp_path / "job").write_text(f"#SBATCH {option}\n")
    assert gpus_per_node(tmp_path / "job") == gpus


def run_job_file(name, folder, *words):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {k: v for k, v in os.environ.items() if "SLURM" not in k} | {"PATH": path}
    command = ["bash", EXAMPLES / name, "--dry-run", "--mock-data", *words]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@slow
def test_a_job_file_runs_dry_and_its_status_tells_of_problems(tmp_path):
    result = run_job_file("rehearsal.sbatch", tmp_path, "--cluster", "a100-80gb-x8")
    has_problems = "Problems:\n- build" in result.stdout  # where no nvcc built the kernels
    assert result.returncode == 2 * has_problems, result.stdout + result.stderr
    assert "nodes of 4 x A100" in result.stdout  # the job's, where the cluster has 8
    assert "The job fits" in result.stdout and "between nodes" in result.stdout
    assert "micro-batches" in result.stderr and not list(tmp_path.iterdir())
    (tmp_path / "runs/rehearsal").mkdir(parents=True)
    (tmp_path / "runs/rehearsal/STOP").touch()
    words = ("--cluster", "a100-80gb-x8", "--json", "--engine", "nothing")
    result = run_job_file("rehearsal.sbatch", tmp_path, *words)
    assert result.returncode == 2
    assert problems(json.loads(result.stdout)).keys() == {"flags", "folder"}


@pytest.mark.long
@pytest.mark.parametrize("name", ["gpt3-175b.sbatch", "gpt3-175b-pipeline.sbatch"])
def test_the_175b_jobs_fit(tmp_path, name):
    result = run_job_file(name, tmp_path, "--cluster", "v100-32gb-x4", "--nodes", "128", "--json")
    figures = json.loads(result.stdout)
    assert figures["fits"] and problems(figures).keys() <= {"disk"}
    for stage in figures["stages"]:
        assert stage["planner_gib"] == pytest.approx(stage["peak_gib"], rel=0.1)


@slow
@pytest.mark.parametrize(
    "flags",
    [
        "--architecture encoder-decoder --micro-batch-size 1 --fp16",  # one scored position
        "--train-samples 960 --rampup-batch-size 4 4 96 --eval-iters 1000 --bf16",
        "--train-iters 1 --objective ul2 --iterations-to-skip 1 --exit-interval 1 --num-workers 2",
        "PP 2 CHUNKS 2 --microbatch-group-size-per-virtual-pipeline-stage 4 --micro-batch-size 2",
        "PP 2 --decoder-first-pipeline-num-layers 1 --log-params-norm --log-timers-to-tensorboard",
    ],
)
def test_unusual_sound_jobs_have_no_problem(tmp_path, flags):
    figures = dry(f"--mock-data --run-dir {tmp_path / 'run'} {flags}", per_node=2)
    assert figures["fits"] and not problems(figures) and not list(tmp_path.iterdir())


@slow
def test_llama_3_8b_fits_one_v100_under_lora(tmp_path):
    flags = "--preset llama3-8b --lora-rank 16 --seq-length 2048 --global-batch-size 8 --mock-data"
    figures = dry(f"{flags} --train-iters 9 --run-dir {tmp_path / 'run'}", "v100-32gb-x4")
    (stage,) = figures["stages"]
    assert figures["fits"] and not problems(figures)
    assert stage["planner_gib"] == pytest.approx(stage["peak_gib"], rel=0.1)


def test_a_short_job_is_described_with_its_own_steps(tmp_path, corpus):
    flags = f"--corpus {corpus} --seq-length 32 --epochs 3 --global-batch-size 128 --num-layers 1"
    figures = dry(f"{flags} --run-dir {tmp_path / 'run'}")
    assert not [note for note in figures["notes"] if "repeats" in note]


@slow
def test_a_background_save_is_counted_and_no_command_is_run(tmp_path):
    """Without sharding one replica writes all, and it is not the rank that is measured."""
    cluster = (EXAMPLES.parent / "planner/v100-135gbit.toml").read_text()
    (tmp_path / "own.toml").write_text(f'{cluster}host_memory = "1 GiB"\n')
    (tmp_path / "tell").write_text(f"#!/bin/sh\ntouch {tmp_path / 'told'}\n")
    (tmp_path / "tell").chmod(0o755)
    flags = f"""--preset gpt3-125m --num-layers 2 --mock-data --fp16 --micro-batch-size 1 CP 2
        --sharding none --train-iters 3 --async-save --on-divergence rollback
        --notify {tmp_path / "tell"} --run-dir {tmp_path / "run"}"""
    figures = dry(flags, str(tmp_path / "own.toml"), per_node=4, warning_seconds=1)
    weights = 2 * 12 * 768**2 + (50257 + 1024) * 768
    assert figures["host_copy_gib"] * 2**30 == pytest.approx(12 * weights, rel=0.01)
    assert figures["host_gib"] - figures["host_copy_gib"] < 4  # under 1 GiB a process
    found = problems(figures)
    assert "GiB of host memory" in found["memory"] and "two saves" in found["warning"]
    assert not (tmp_path / "told").exists()

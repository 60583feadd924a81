"""The planner and the dry run count a row's drafts, and no state for frozen weights."""

import pytest
from dry_running import dry, problems
from launching import train

MODEL = "predict --preset gpt3-1.3b --nodes 1 --fp16 --micro-batch-size 2 --attention-kernel tiled"


def test_drafts_cost_what_a_longer_row_does_and_frozen_weights_only_their_place(plan):
    def predicted(flags):
        return plan(f"{MODEL} --seq-length 1024 --max-position-embeddings 2048 {flags}")["plans"][0]

    drafts, longer = (
        predicted("--draft-tokens 4 --draft-anchors 256"),
        predicted("--seq-length 2048"),
    )
    assert drafts["memory_gib"] == pytest.approx(longer["memory_gib"])
    assert drafts["tokens_per_second"] == pytest.approx(longer["tokens_per_second"] / 2)
    assert "--draft-anchors 256" in " ".join(drafts["flags"])
    frozen = predicted("--draft-tokens 4 --draft-anchors 256 --draft-adapter-rank 8")
    for use in ("gradients", "optimizer"):
        assert 0 < frozen["memory_gib"][use] < 0.01 * drafts["memory_gib"][use]
    assert frozen["step_seconds"] < drafts["step_seconds"]
    assert frozen["checkpoints"]["checkpoint_bytes"] < 4.1 * frozen["parameters"]


def test_a_layout_that_cannot_split_the_drafts_is_refused(refusal):
    flags = "--tensor-model-parallel-size 4 --sequence-parallel --draft-tokens 3 --draft-anchors 5"
    assert "--draft-anchors 5 x 3 drafts must be a multiple of TP 4" in refusal(f"{MODEL} {flags}")


@pytest.mark.slow
def test_a_dry_run_agrees_with_the_planner(tmp_path):
    model = "--mock-data --vocab-size 2048 --num-layers 4 --hidden-size 512 --num-attention-heads 8"
    flags = f"{model} --seq-length 256 --global-batch-size 4 --micro-batch-size 4 --eval-iters 0"
    train(tmp_path / "base", f"{flags} --train-iters 1", base="")
    flags += f" --train-iters 3 --fp16 --attention-kernel tiled --run-dir {tmp_path / 'dry'}"
    adapter = f"--draft-adapter-rank 4 --pretrained-checkpoint {tmp_path / 'base'}"
    stages = []
    for more in ("", "--draft-tokens 4", f"--draft-tokens 4 {adapter}"):
        figures = dry(f"{flags} {more}", "v100-32gb-x4")
        assert not problems(figures)
        stages += figures["stages"]
        assert stages[-1]["planner_gib"] == pytest.approx(stages[-1]["peak_gib"], rel=0.25)
    assert not problems(dry(f"{flags} {more} --sharding full", "v100-32gb-x4"))
    plain, drafts, frozen = stages
    assert drafts["phases_gib"]["step"] > plain["phases_gib"]["step"]
    assert frozen["parts_gib"]["optimizer"] < 0.02 * drafts["parts_gib"]["optimizer"]

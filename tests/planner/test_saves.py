"""Background saves and rollbacks, in a plan and in the jobs that are written or shipped."""

from dataclasses import replace

import pytest
from job_files import EXAMPLES, accepted, launches

from megatron_ext.planner import Question, load_cluster, search
from megatron_ext.training.flags.checks import find_mistakes
from megatron_ext.training.flags.parser import parse_flags

CLUSTER = (EXAMPLES.parent / "planner/v100-135gbit.toml").read_text()
SMALL = "search --top 1 --preset gpt3-13b --nodes 8"
TRAINING_JOBS = sorted(path for path in EXAMPLES.glob("*.sbatch") if "bench" not in path.name)


@pytest.mark.parametrize(
    ("layout", "share"),
    [
        ("--sharding none", 1),
        ("--sharding optimizer", 1 / 4),
        ("--sharding full --context-parallel-size 2", 1 / 4),
        ("--sharding none --context-parallel-size 4", 1),
        ("--sharding none --tensor-model-parallel-size 8", 1 / 2),
        ("--sharding optimizer --pipeline-model-parallel-size 4", 1 / 4),
    ],
)
def test_the_fullest_node_holds_what_its_replicas_write(plan, layout, share):
    """The plan counts the padded vocabulary and each rank's position embedding, which add 1%."""
    saves = plan(f"predict --preset gpt3-1.3b --nodes 4 {layout}")["plans"][0]["checkpoints"]
    assert saves["host_copy_bytes"] == pytest.approx(share * saves["checkpoint_bytes"], rel=0.02)


def test_a_background_save_ends_before_the_next_and_costs_less():
    cluster = load_cluster("v100-32gb-x4")
    clusters = (cluster, replace(cluster, host_memory_gib=20))
    roomy, short = (search(Question(each), 128)[0] for each in clusters)
    background, blocking = roomy.saves(), short.saves()
    assert background.in_background and not blocking.in_background
    assert blocking.pause_seconds == blocking.save_seconds == background.save_seconds
    assert background.added_share < blocking.added_share / 10
    assert 4 * background.save_seconds <= background.save_interval * roomy.time.seconds
    assert background.save_interval < blocking.save_interval
    assert roomy.figures()["days"] < roomy.figures()["days_with_saves"]


@pytest.mark.parametrize(("memory", "fits"), [("1 TB", True), ("24 GiB", False)])
def test_a_job_saves_in_the_background_only_with_room_for_it(plan, refusal, tmp_path, memory, fits):
    (tmp_path / "own.toml").write_text(f'{CLUSTER}host_memory = "{memory}"\n')
    question = f"{SMALL} --cluster {tmp_path / 'own.toml'} --sbatch {tmp_path / 'planned'}"
    answer = plan(f"{question} --rehearsal {tmp_path / 'small'}")
    assert any("--async-save does not fit" in line for line in answer["assumptions"]) != fits
    for name in ("planned", "small"):
        for flags, *_ in accepted((tmp_path / name).read_text(), tmp_path):
            assert (bool(flags.async_save), flags.on_divergence) == (fits, "rollback")
    if not fits:
        assert "drop the flag, or add nodes" in refusal(f"{question} --async-save")


@pytest.mark.parametrize("own", ["--on-divergence continue", "--no-save-optim"])
def test_a_written_job_takes_the_users_flags_once(plan, tmp_path, own):
    others = f"{own} --async-save --spike-patience 5 --log-layers-interval 9 --sbatch"
    plan(f"{SMALL} {others}", tmp_path / "planned", "--notify", "tell 'me' $X")
    script = (tmp_path / "planned").read_text()
    ((flags, *_),), (words,) = accepted(script, tmp_path), launches(script, tmp_path)
    assert (flags.notify, flags.spike_patience, flags.repeated) == ("tell 'me' $X", 5, ())
    assert words.count("--async-save") == 1 and "rollback" not in words


@pytest.mark.parametrize("path", TRAINING_JOBS, ids=lambda path: path.stem)
def test_a_shipped_job_rolls_back_unless_the_user_says_otherwise(tmp_path, path):
    policies = {"--seed=1": "rollback", "--on-divergence=stop": "stop", "--no-save-optim": "stop"}
    for word, policy in policies.items():
        for words in launches(path.read_text(), tmp_path, word):
            flags, mistakes = parse_flags(words)
            assert flags.async_save and flags.on_divergence == policy
            assert not [*mistakes, *find_mistakes(flags), *flags.repeated]

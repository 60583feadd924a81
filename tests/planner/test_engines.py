import pytest

from megatron_ext.planner import Question, load_cluster, search
from megatron_ext.training.command_line import read_command_line
from megatron_ext.util.errors import UsageError

CLUSTER = load_cluster("v100-32gb-x4")


def test_the_deepspeed_engine_accepts_every_plan_made_for_it():
    plans = search(Question(CLUSTER, "gpt3-2.7b", engine="deepspeed"), nodes=4, top=30)
    assert {plan.job.layout.tp for plan in plans} > {1}
    for plan in plans:
        assert read_command_line(plan.flags).engine == "deepspeed"


def test_it_has_no_pipeline():
    with pytest.raises(UsageError, match="no pipeline"):
        Question(CLUSTER, pp=2, engine="deepspeed")

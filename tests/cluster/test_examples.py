import re
from pathlib import Path

from megatron_ext import cli

EXAMPLES = Path(__file__).parents[2] / "examples" / "slurm"


def test_the_rehearsal_differs_from_the_large_job_in_size_alone():
    small, large = (
        (EXAMPLES / name).read_text().splitlines()
        for name in ("rehearsal.sbatch", "gpt3-175b.sbatch")
    )
    differing = [
        a.split("=")[0] for a, b in zip(small, large, strict=True) if a != b and a[:2] != "# "
    ]
    assert differing == ["#SBATCH --job-name", "#SBATCH --nodes", "#SBATCH --time", "SIZE"]


def test_a_large_job_outwaits_its_warning_and_takes_all_memory(tmp_path):
    planned = tmp_path / "job.sbatch"
    question = "plan search --preset gpt3-13b --nodes 8 --sharding full"
    assert cli.main([*question.split(), "--sbatch", str(planned)]) == 0
    for text in (planned.read_text(), (EXAMPLES / "gpt3-175b.sbatch").read_text()):
        minutes = int(re.search(r"--distributed-timeout-minutes (\d+)", text)[1])
        assert 0.8 * 60 * minutes >= int(re.search(r"USR1@(\d+)", text)[1])
        assert "#SBATCH --mem=0" in text

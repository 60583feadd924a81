import numpy as np
import pytest
from megatron.core.datasets.utils import Split

from megatron_ext.data.dataset import ENDLESS, Samples
from megatron_ext.objectives.prefix import PrefixLM


@pytest.mark.parametrize(("split", "is_reordered"), [(Split.train, True), (Split.valid, False)])
def test_rows_that_run_out_are_trained_on_in_a_new_order(split, is_reordered):
    """Stored runs of earlier releases read a blend so; `test_mixtures.py` covers the new ones."""
    rows = [{"row": np.full(5, number)} for number in range(30)]
    samples = Samples(rows, split, PrefixLM(), length=4, seed=1, period=ENDLESS, strides=True)
    numbers = [int(sample.tokens[0]) for sample in samples.__getitems__(range(60))]
    assert numbers[:30] == sorted(numbers[30:]) == list(range(30))
    assert (numbers[30:] != numbers[:30]) == is_reordered

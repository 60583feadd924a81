"""Bad batches, planted by their samples' indices, so that every run meets the same ones."""

import torch
from launching import pretrain

ROWS = 12  # of a step, as in `launching.SMALL`


def plant(kind, first_step, last_step, rows=ROWS):
    """Give these steps' training samples random labels ("noise"), or weights of NaN ("nan")."""
    from megatron_ext.data.dataset import Samples, Split

    good = Samples.batch

    def batch(self, indices):
        made = good(self, indices)
        made = made._replace(labels=made.labels.clone(), loss_mask=made.loss_mask.clone())
        for row, index in enumerate(indices):
            if self.split == Split.train and first_step <= index // rows + 1 <= last_step:
                if kind == "noise":
                    made.labels[row].random_(256, generator=torch.Generator().manual_seed(index))
                else:
                    made.loss_mask[row, -1] = torch.nan
        return made

    Samples.batch = batch
    if kind == "nan":  # which the check of the first samples would refuse
        from megatron_ext.data import dataset

        dataset._check_samples = lambda _: None


def with_bad_batches(argv):
    """The last argument says which: `noise:30:40`, or several of them joined by commas."""
    for stretch in argv.pop().split(","):
        kind, first, last = stretch.split(":")
        plant(kind, int(first), int(last))
    return pretrain(argv)

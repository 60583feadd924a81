"""What surrounds Megatron's training loop. The entry point is `megatron_ext.pretrain`.

`job.py` takes a run through these, in this order:

    command_line.py, flags/   parse the flags and find their mistakes
    processes/                join the other ranks, and watch for hangs
    resolving/                find the checkpoint and the data, and settle every setting
    start_up.py               build the run's parts, and call them at the loop's events
    engines/                  translate the settings, and start Megatron's loop
    callbacks/                the parts: build data, load, record, save
    tuning/                   check and time the kernels, before the model is built
    step.py                   run one micro-batch forward, and sum its loss
    reporting/                write the summary, the console's lines and the metrics
"""

from megatron_ext.patches import quiet_import

quiet_import.apply_to_training()

"""Training on the simulated GPU. Each rank leaves a record of what the GPU saw."""

import json
import os
from pathlib import Path

from launching import start

from megatron_ext.patches import quiet_import

quiet_import.apply_to_training()
from megatron.training.callbacks import Callback  # noqa: E402


class Observer(Callback):
    """Note the communicators that exist before the model, and the waits of each training step."""

    def __init__(self, gpu):
        self.gpu, self.early, self.waits = gpu, set(), []
        self.sent = 0  # bytes, in the last step

    def on_setup_start(self, context):
        self.early = set(self.gpu.communicators)

    def on_train_step_start(self, context):
        self.before = self.gpu.waits.copy()
        self.gpu.sent_bytes.clear()

    def on_train_step_end(self, context):
        self.waits.append(self.gpu.waits - self.before)
        self.sent = self.gpu.sent_bytes.total()


def pretrain_on(argv, callbacks=()):
    """Train on the simulated GPU that the last two of `argv` name."""
    from megatron_ext.pretrain import main
    from megatron_ext.simulation import simulate

    *argv, _, name = argv
    gpu = simulate(name)
    observer = Observer(gpu)
    status = main(argv, callbacks=[observer, *callbacks])
    late = {key: line for key, line in gpu.communicators.items() if key not in observer.early}
    seen = {"operators": gpu.operators, "waits": observer.waits, "late_communicators": late}
    seen["peak_bytes"] = gpu.memory.peak_bytes
    seen["sent_bytes"] = observer.sent
    run_dir = Path(argv[argv.index("--run-dir") + 1])
    (run_dir / f"gpu-{os.environ['RANK']}.json").write_text(json.dumps(seen))
    assert not gpu.faults, gpu.faults
    return status


def start_on(gpu, run_dir, flags="", main=pretrain_on, **options):
    return start(run_dir, f"{flags} --gpu {gpu}", main=main, on_gpu=False, **options)


def train_on(gpu, run_dir, flags="", **options):
    """Train to the end, and return the output."""
    return start_on(gpu, run_dir, flags, **options).wait().check().output


def seen(run_dir):
    """Return each rank's record."""
    return [json.loads(path.read_text()) for path in sorted(Path(run_dir).glob("gpu-*.json"))]

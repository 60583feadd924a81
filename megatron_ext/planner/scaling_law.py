"""Predict the loss from a model's size and its tokens: L = E + A / N^alpha + B / D^beta.

The form is that of Hoffmann et al. (2022). The constants are the refit by Besiroglu et al. (2024),
"Chinchilla Scaling: A replication attempt", as public code quotes its equation 3.
"""

from __future__ import annotations

from megatron_ext.util.errors import UsageError

E, A, B, ALPHA, BETA = 1.8172, 482.01, 2085.43, 0.3478, 0.3658
CAVEAT = (
    "Losses follow Hoffmann et al. (2022) as refitted by Besiroglu et al. (2024): causal models of "
    "up to 16B, one epoch, their data and tokenizer. Yours will differ, and a small change of loss "
    "is a large one of tokens."
)


def loss_after(parameters: float, tokens: float) -> float:
    """Return the loss of a model that has trained on `tokens`."""
    return E + A / parameters**ALPHA + B / tokens**BETA


def tokens_to_reach(parameters: float, loss: float) -> float:
    """Return the tokens that a model needs to reach `loss`."""
    floor = E + A / parameters**ALPHA
    if loss <= floor:
        raise UsageError(
            f"under the scaling law {parameters:.3g} parameters never get below a loss of "
            f"{floor:.3f}: ask for a higher loss or a larger model"
        )
    return max(1.0, (B / (loss - floor)) ** (1 / BETA))

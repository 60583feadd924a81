"""Read the settings that stock Megatron stores with its tensors, and list the unsupported ones."""

from __future__ import annotations

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import yaml

from megatron_ext.util.errors import UsageError

RUN_CONFIG = "run_config.yaml"
COMMON_FILE = "common.pt"  # where releases before 0.21 may have put the common state
COMMON_KEY = "common_state/shard_0_1"

# Each changes the model's function when it is set, and `Shape` has no field for it.
FOREIGN_SETTINGS = (
    "num_experts",
    "num_moe_experts",
    "multi_latent_attention",
    "hybrid_layer_pattern",
    "hybrid_override_pattern",
    "is_hybrid_model",
    "heterogeneous_layers_config_path",
    "mtp_num_layers",
    "experimental_attention_variant",
    "window_size",
    "softmax_scale",
    "attn_logit_softcapping",
    "qk_l2_norm",
    "attention_output_gate",
    "no_rope_freq",
    "quick_geglu",
    "glu_linear_offset",
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
    "use_mup",
    "enable_mhc_connections",
    "wide_residual",
)
# This maps a name in older arguments, or in a run configuration, to that of the current flag.
RENAMED = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
}


class _Inert:
    """Stands in for whatever a pickle names beyond torch's and Megatron's lists of safe classes."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def foreign_settings(settings: Mapping[str, Any]) -> list[str]:
    """List the settings that no checkpoint of ours can record, as `name=value`."""
    names = [name for name in FOREIGN_SETTINGS if settings.get(name)]
    if settings.get("softmax_type", "vanilla") != "vanilla":
        names.append("softmax_type")
    return [f"{name}={settings[name]}" for name in names]


def read_common_state(folder: Path, index: Any) -> dict[str, Any]:
    """Read what a checkpoint holds beside tensors. It is a pickle, of which nothing is run."""
    if (folder / COMMON_FILE).exists():
        return _unpickle((folder / COMMON_FILE).read_bytes(), folder / COMMON_FILE)
    for key, place in index.storage_data.items():
        if key.fqn == COMMON_KEY:
            with (folder / place.relative_path).open("rb") as file:
                file.seek(place.offset)
                return _unpickle(file.read(place.length), folder / place.relative_path)
    return {}


def read_settings(folder: Path, common: dict[str, Any]) -> dict[str, Any]:
    """Return the stored settings, if there are any, under the names of Megatron's flags."""
    args = common.get("args") or {}
    settings = _renamed(args if isinstance(args, dict) else vars(args))
    if settings.get("use_rotary_position_embeddings"):
        settings["position_embedding_type"] = "rope"
    if settings:  # Megatron's fused GELU is the tanh form, and it ignores --openai-gelu
        settings["openai_gelu"] = settings.get("bias_gelu_fusion", False)
    if (folder / RUN_CONFIG).exists():
        settings |= _from_run_config(folder / RUN_CONFIG)
    if settings.get("use_te_activation_func"):
        settings["openai_gelu"] = True
    return settings


def _from_run_config(path: Path) -> dict[str, Any]:
    """Read the model's section of a run configuration.

    That section built the model, so it wins over the stored arguments.
    """
    try:
        model = yaml.safe_load(path.read_bytes()).get("model") or {}
        settings = _renamed(model | (model.get("transformer") or {}))
        activation = (settings.get("activation_func") or {}).get("_target_", "").split(".")[-1]
    except (yaml.YAMLError, AttributeError, TypeError) as error:
        raise UsageError(f"{path} is damaged: {' '.join(str(error).split())}") from None
    settings.pop("vocab_size", None)  # padded or not, as the script chose
    if "seq_length" in settings:
        settings["max_position_embeddings"] = settings.pop("seq_length")
    if activation:
        known = ("silu",) if settings.get("gated_linear_unit") else ("gelu", "squared_relu")
        if activation not in known:
            gated = "gated " if settings.get("gated_linear_unit") else ""
            raise UsageError(
                f"{path}: this model cannot compute the activation {gated}{activation}"
            )
        settings["squared_relu"] = activation == "squared_relu"
        settings["openai_gelu"] = settings.get("bias_activation_fusion", False)
    return settings


def _renamed(settings: dict[str, Any]) -> dict[str, Any]:
    return {RENAMED.get(name, name): value for name, value in settings.items()}


def _unpickle(data: bytes, path: Path) -> dict[str, Any]:
    """Load with torch's restricted unpickler. Arguments often hold objects of a team's own."""
    try:
        unknown = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
        with torch.serialization.safe_globals([(_Inert, name) for name in unknown]):
            state = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        return dict(state[0] if isinstance(state, list) else state)
    except Exception as error:  # a damaged pickle may fail in any way
        raise UsageError(
            f"cannot read the settings in {path} ({type(error).__name__}): it is damaged, or is "
            "a pickle that would run code. Get another copy of the checkpoint"
        ) from None

"""Loads a transformers model, and refuses one whose missing weights would be initialized randomly."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from xmr.core.encoder_spec import Modality
from xmr.core.errors import RunError, UserError
from xmr.encoders.files import ModelFiles


def is_dual_encoder(files: ModelFiles) -> bool:
    """Whether the model has an image tower and a text tower, as CLIP and SigLIP do."""
    return {"vision_config", "text_config"} <= files.read_config("config.json").keys()


@contextlib.contextmanager
def translate_model_errors(files: ModelFiles, modality: Modality) -> Iterator[None]:
    """Raise UserError for a model that fails to load, or does not accept `modality`."""
    try:
        yield
    except (UserError, RunError, MemoryError):
        raise
    except Exception as error:  # each architecture fails in its own way
        if getattr(error, "errno", None):  # such as a full disk
            raise
        cause = str(error).strip().partition("\n")[0][:300]
        raise UserError(f"{files.model} cannot serve as the {modality} encoder: {cause}") from error


def silence_transformers() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def load_model(files: ModelFiles) -> tuple[Any, bool]:
    """Return the float32 model, and whether its pooling layer was trained."""
    import torch
    import transformers

    silence_transformers()
    model, loading_info = transformers.AutoModel.from_pretrained(
        files.path, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
    )
    missing_keys = sorted(loading_info["missing_keys"])
    if untrained := [key for key in missing_keys if "pooler" not in key and "mask_token" not in key]:
        raise UserError(f"{files.model} lacks weights that its model needs, such as {untrained[0]}.")
    return model, not any("pooler" in key for key in missing_keys)

"""transformers models as modules that return one vector per item."""

from __future__ import annotations

import torch

from xmr.encoders.files import ModelFiles
from xmr.encoders.pretrained import is_dual_encoder, load_model


class PooledImageModel(torch.nn.Module):
    def __init__(self, files: ModelFiles) -> None:
        super().__init__()
        self.model, self.has_pooler = load_model(files)
        self.is_dual = is_dual_encoder(files)
        if self.is_dual:
            self.model.text_model = None

    def forward(self, **inputs: torch.Tensor) -> torch.Tensor:
        output = self.model.get_image_features(**inputs) if self.is_dual else self.model(**inputs)
        if self.has_pooler and output.get("pooler_output") is not None:
            return output.pooler_output.flatten(1)
        states = output.last_hidden_state
        return states[:, 0] if states.ndim == 3 else states.mean(dim=(2, 3))


class PooledTextModel(torch.nn.Module):
    def __init__(self, files: ModelFiles, pooling: str, normalize: bool) -> None:
        super().__init__()
        self.model, _ = load_model(files)
        self.pooling, self.normalize = pooling, normalize
        if pooling == "model":
            self.model.vision_model = None
        elif self.model.config.is_encoder_decoder:
            self.model = self.model.get_encoder()

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        if self.pooling == "model":
            return self.model.get_text_features(input_ids=input_ids).pooler_output
        states = self.model(input_ids=input_ids).last_hidden_state.float()
        pooled = (
            states.mean(dim=1)
            if self.pooling == "mean"
            else states[:, {"first": 0, "last": -1}[self.pooling]]
        )
        return torch.nn.functional.normalize(pooled) if self.normalize else pooled

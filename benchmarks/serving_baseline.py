"""A conventional search service: FastAPI, transformers and a flat index."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click
import faiss
import numpy as np
import torch
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from transformers import AutoModel, AutoTokenizer


class BaselineQuery(BaseModel):
    text: str
    k: int = 10


@click.command()
@click.argument("encoder")
@click.argument("gallery", type=click.Path(path_type=Path))
@click.option("--port", type=int)
def main(encoder: str, gallery: Path, port: int) -> None:
    """GALLERY is an .npz of image features."""
    tokenizer, model = AutoTokenizer.from_pretrained(encoder), AutoModel.from_pretrained(encoder).eval()
    vectors = np.load(gallery)["image"].astype(np.float32)
    faiss.normalize_L2(vectors)
    faiss.omp_set_num_threads(1)
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    items = [{"id": str(i), "text": f"item {i}", "labels": ["one", "two"]} for i in range(len(vectors))]
    app = FastAPI()

    @torch.inference_mode()
    def embed_text(text: str) -> np.ndarray:
        if model.config.model_type.startswith("siglip"):
            tokens = tokenizer(text.lower(), padding="max_length", max_length=64, return_tensors="pt")
            return model.text_model(tokens["input_ids"]).pooler_output.numpy()
        return model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(dim=1).numpy()

    @app.post("/search")
    def search_items(query: BaselineQuery) -> dict[str, Any]:
        vector = embed_text(query.text)
        faiss.normalize_L2(vector)
        scores, rows = index.search(vector, query.k)
        return {
            "results": [items[row] | {"score": s} for row, s in zip(rows[0], scores[0].tolist(), strict=True)]
        }

    @app.get("/health")
    def check_health() -> str:
        return "ok"

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")


if __name__ == "__main__":
    main()

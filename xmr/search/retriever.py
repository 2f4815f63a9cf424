"""One model version over its live index. Python, the command, HTTP and evaluation all search through it."""

from __future__ import annotations

import difflib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from PIL import Image

from xmr.core.encoder_spec import MODALITIES, Modality
from xmr.core.errors import NotFound, UserError
from xmr.core.workspace import ModelVersion
from xmr.data.sources.record import normalize_name
from xmr.model.bundle import read_manifest
from xmr.search.encoding import Encoders, ImageInput, open_image
from xmr.search.field_index import LABELS
from xmr.search.filters import evaluate_filter
from xmr.search.fusion import SearchSettings
from xmr.search.gallery import Gallery
from xmr.search.keywords.spelling import correct_spelling
from xmr.search.live_index import LiveIndex
from xmr.search.query import Query, Selection, Target, validate_fields
from xmr.search.query_parts import build_parts, encode_parts, read_item_part
from xmr.search.results import Response, count_facets, format_item, run_query
from xmr.search.signals.base import QueryPart, SearchContext

POLL_SECONDS = 0.5


@dataclass(frozen=True)
class ValidatedQuery:
    """A query that has passed the quick checks, and can join a batch."""

    query: Query
    image: Image.Image | None
    parts: list[QueryPart]  # from `id` or `features`, which need no encoder


class Retriever:
    """Thread-safe."""

    def __init__(self, index: LiveIndex, encoders: Encoders | None = None) -> None:
        self.index = index
        self.version = index.version
        self.model = index.bundle.model
        self.encoders = encoders or Encoders(index.bundle.manifest.encoders)
        self.settings = SearchSettings.model_validate(self.model.search)
        self._polled_at = time.monotonic()

    @classmethod
    def open(
        cls, version: ModelVersion, threads: int | None = None, spare: Encoders | None = None
    ) -> Retriever:
        """`spare` encoders are already loaded, and are used if they are the model's."""
        specs = read_manifest(version.bundle).encoders
        encoders = spare if spare and spare.specs == specs else Encoders(specs, threads)
        return cls(LiveIndex.open(version, threads, encoders.load_encoder), encoders)

    def __repr__(self) -> str:
        return f"<Retriever {self.version} with {len(self.gallery)} items>"

    @property
    def gallery(self) -> Gallery:
        return self.index.gallery

    def search(
        self,
        text: str | None = None,
        *,
        image: ImageInput | None = None,
        id: str | None = None,
        features: Sequence[float] | np.ndarray | None = None,
        target: Target | None = None,
        modality: Modality | None = None,
        k: int = 10,
        focus: float | None = None,
        labels: Sequence[str] | str = (),
        filter: Mapping[str, Any] | None = None,
        facets: Sequence[str] | str = (),
        offset: int = 0,
        negative_text: str | None = None,
        group_by: str | None = None,
        min_relevance: float | None = None,
        explain: bool = False,
        ranking: Literal["embedding", "hash"] | None = None,
    ) -> Response:
        """The response of `POST /search`. `image` is a path, a file's bytes or a Pillow image."""
        query = validate_fields(
            Query,
            text=text,
            id=id,
            features=features.ravel().tolist() if isinstance(features, np.ndarray) else features,
            target=target,
            modality=modality,
            k=k,
            focus=focus,
            labels=[labels] if isinstance(labels, str) else labels,
            filter=filter,
            facets=[facets] if isinstance(facets, str) else facets,
            offset=offset,
            negative_text=negative_text,
            group_by=group_by,
            min_relevance=min_relevance,
            explain=explain,
            ranking=ranking,
        )
        if time.monotonic() - self._polled_at > POLL_SECONDS:
            self.index.refresh()
            self._polled_at = time.monotonic()
        return self.search_batch([self.validate_query(query, None if image is None else open_image(image))])[
            0
        ]

    def validate_query(self, query: Query, image: Image.Image | None = None) -> ValidatedQuery:
        has_content = query.text is not None or image is not None
        if has_content + (query.id is not None) + (query.features is not None) != 1:
            raise UserError("Search by a text, an image or both, or else by an id, or else by features.")
        if query.ranking and query.target == "all":
            raise UserError("`ranking` needs `target` image or text.")
        if query.text or query.negative_text:
            self.encoders.get_encoder("text")
        if image is not None:
            self.encoders.get_encoder("image")
        parts = []
        if query.id is not None:
            parts = self._read_item_parts(query, query.id)
        elif query.features is not None:
            modality = query.modality or self._infer_modality(query, len(query.features))
            parts = build_parts(
                self.model, modality, self.encoders.validate_features([query.features], modality)
            )
        return ValidatedQuery(query, image, parts)

    def _read_item_parts(self, query: Query, id_: str) -> list[QueryPart]:
        segment, position = self.gallery.locate_id(id_)
        modalities = [query.modality] if query.modality else [m for m in MODALITIES if m != query.target]
        parts = [part for modality in modalities if (part := read_item_part(segment, position, modality))]
        if not parts:
            raise UserError(f"The item {id_!r} has no {modalities[0]} to search with.")
        return parts

    def _infer_modality(self, query: Query, width: int) -> Modality:
        matching = [modality for modality in MODALITIES if self.encoders.specs[modality].dimension == width]
        return matching[0] if len(matching) == 1 else "image" if query.target == "text" else "text"

    def search_batch(self, batch: Sequence[ValidatedQuery]) -> list[Response]:
        """Encodes the queries together, and searches one snapshot of the collection."""
        context = self.create_context()
        queries = [each.query for each in batch]
        masks = [self._select_items(query, context.gallery) for query in queries]
        texts = [self.correct_text(q.text, context.gallery) if q.target == "all" else q.text for q in queries]
        distinct = list(dict.fromkeys(filter(None, (*texts, *(query.negative_text for query in queries)))))
        with_retrieval = any(query.target == "all" for query in queries)
        encoded = encode_parts(self.model, self.encoders, "text", distinct, with_retrieval)
        text_parts: dict[str | None, QueryPart] = dict(zip(distinct, encoded, strict=True))
        images = [each.image for each in batch if each.image is not None]
        image_parts = iter(encode_parts(self.model, self.encoders, "image", images))
        responses = []
        for each, text, mask in zip(batch, texts, masks, strict=True):
            parts = each.parts + ([] if each.image is None else [next(image_parts)])
            parts += [text_parts[text]] if text else []
            negative = text_parts.get(each.query.negative_text)
            response = {"model": self.version.name, "version": self.version.version}
            response |= run_query(each.query, parts, negative, mask, context, self.settings)
            responses.append(response | ({} if text == each.query.text else {"corrected_text": text}))
        return responses

    def create_context(self) -> SearchContext:
        return SearchContext(self.gallery, self.model, self.encoders.specs.aligned, self.settings.adapters)

    def correct_text(self, text: str | None, gallery: Gallery) -> str | None:
        return text and correct_spelling(text, gallery, self.encoders.is_dictionary_word)

    def _select_items(self, selection: Selection, gallery: Gallery) -> np.ndarray:
        mask = evaluate_filter(selection.filter, gallery) if selection.filter else gallery.alive
        for label in selection.labels:
            known = gallery.get_field(LABELS).spellings
            if normalize_name(label) not in known and label not in self.model.label_names:
                close = difflib.get_close_matches(normalize_name(label), known, n=1)
                hint = f" Did you mean {known[close[0]]!r}?" if close else ""
                raise UserError(f"No item has the label {label!r}.{hint}")
            mask = mask & evaluate_filter({LABELS: label}, gallery)
        return mask

    def embed_texts(self, texts: Sequence[str], space: str = "embedding") -> np.ndarray:
        """[texts, dimension] float32. The inner product with `embed_images` is the score in `space`."""
        return self.embed([texts] if isinstance(texts, str) else texts, "text", space)

    def embed_images(self, images: Sequence[ImageInput], space: str = "embedding") -> np.ndarray:
        sources = [images] if isinstance(images, str | bytes) else images
        # One at a time, since decoded images are large.
        rows = [self.embed([open_image(source)], "image", space) for source in sources]
        return np.concatenate(rows) if rows else self.embed([], "image", space)

    def embed(self, inputs: Sequence[Any], modality: Modality, space: str) -> np.ndarray:
        self.check_embedding(modality, space)
        return self.model.project(self.encoders.encode(inputs, modality), modality).spaces[space]

    def check_embedding(self, modality: Modality, space: str) -> None:
        self.encoders.get_encoder(modality)
        if space not in (spaces := set(self.model.rankings) - {"default"}):
            raise UserError(f"This model has no space {space!r}. Choose from {', '.join(sorted(spaces))}.")

    def get_item(self, id: str) -> dict[str, Any]:
        segment, position = self.gallery.locate_id(id)
        return format_item(segment, position) | {"texts": list(segment.read_item(position).texts)}

    def get_thumbnail(self, id: str) -> bytes:
        segment, position = self.gallery.locate_id(id)
        if (content := segment.items["thumbnail"][position].as_py()) is None:
            raise NotFound(f"The item {id!r} has no image.")
        return bytes(content)

    def sample_items(self, selection: Selection) -> Response:
        """A fixed random sample of the selected items. A larger `k` extends the same list."""
        gallery = self.gallery
        mask = self._select_items(selection, gallery)
        results = [format_item(*gallery.locate_index(i)) for i in gallery.sample_indexes(selection.k, mask)]
        return {"results": results} | count_facets(gallery, selection.facets, mask)

    def describe(self) -> dict[str, Any]:
        """What `GET /info` says of the model and its items."""
        gallery = self.gallery
        ann_indexes = gallery.views[0].segment.ann_indexes
        return {
            "items": len(gallery),
            "labels": sorted(gallery.get_field(LABELS).spellings.values()),
            "fields": {
                field.name: {"type": field.type, "value_count": len(field.spellings)}
                for field in map(gallery.get_field, gallery.field_names)
            },
            "queries": [*filter(self.encoders.has_encoder, MODALITIES), "id", "features"],
            "has_focus": len(self.model.ranker.spaces) > 1,
            "default_focus": self.model.ranker.default_focus,
            "encoders": {m: self.encoders.specs[m].model or self.encoders.specs[m].kind for m in MODALITIES},
            "index_recall": {name: index.settings.recall for name, index in ann_indexes.items()},
        }

    def warm_up(self) -> None:
        """Does all that the first requests would otherwise wait for."""
        self.gallery.warm_up()
        specs = self.encoders.specs
        if not self.encoders.has_encoder("text"):
            self.search(features=np.ones(specs.text.dimension), modality="text")
            return
        for spec in filter(None, (specs.text, specs.retrieval)):
            self.encoders.get_single_thread_encoder(spec)
        self.embed([Image.new("RGB", (64, 64))], "image", "embedding")
        self.search("warm up")

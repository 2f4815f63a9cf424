"""The bodies of requests and responses."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from xmr.core.encoder_spec import Modality
from xmr.data.item import MAX_IMAGES, MAX_TEXTS, Features, ItemText, Labels, Metadata
from xmr.search.query import Query, Text

MAX_EMBEDDING_INPUTS = 256

Base64Image = Annotated[str, Field(min_length=1, description="An image file, as base64 or as a data URI.")]
ImageCountLimit = Field(max_length=MAX_IMAGES, fail_fast=True)
TextCountLimit = Field(max_length=MAX_TEXTS, fail_fast=True)


class SearchRequest(Query):
    model_config = ConfigDict(json_schema_extra={"examples": [{"text": "a giraffe", "k": 10}]})

    image: Base64Image | None = None


class ItemRequest(BaseModel):
    """Images, texts or both; or features, if the model was trained on ready features."""

    model_config = ConfigDict(extra="forbid")

    image: Annotated[list[Base64Image], ImageCountLimit] | Base64Image | None = None
    text: Annotated[list[ItemText], TextCountLimit] | ItemText | None = None
    labels: Labels = []
    metadata: Metadata = {}
    image_features: Annotated[list[Features], ImageCountLimit] | Features | None = None
    text_features: Annotated[list[Features], TextCountLimit] | Features | None = None

    @field_validator("image", "text", mode="before")
    @classmethod
    def _wrap_string(cls, value: Any) -> Any:
        """Validation reports a union's first member, so one value must be checked as a list too."""
        return [value] if isinstance(value, str) else value

    @field_validator("image_features", "text_features", mode="before")
    @classmethod
    def _wrap_vector(cls, value: Any) -> Any:
        return [value] if isinstance(value, list) and value and not isinstance(value[0], list) else value


class EmbeddingsRequest(BaseModel):
    input: (
        Annotated[list[str], Field(min_length=1, max_length=MAX_EMBEDDING_INPUTS, fail_fast=True)] | str
    ) = Field(description="Texts, or images as base64 or data URIs.")
    modality: Modality = "text"
    space: Literal["embedding", "labels", "item"] = Field("embedding", description="The vector space.")
    model: str | None = Field(None, description="Ignored: a server has one model.")
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, description="If given, it must equal the model's.")


class EmbeddingTexts(BaseModel):
    input: list[Text]


class ItemSummary(BaseModel):
    id: str
    text: str | None
    labels: list[str]
    image_url: str | None
    metadata: dict[str, Any]


class ItemResponse(ItemSummary):
    texts: list[str]


class SearchResult(ItemSummary):
    score: float = Field(description="Orders the results of one query.")
    relevance: float = Field(description="From 0 to 1, and comparable between queries.")
    explanation: dict[str, float] = Field({}, description="With `explain`: each signal's contribution.")


class QueryLabel(BaseModel):
    label: str
    probability: float


class FacetedResponse(BaseModel):
    facets: dict[str, dict[str, int]] = Field({}, description="If requested: each value's item count.")


class SearchResponse(FacetedResponse):
    model: str
    version: int
    results: list[SearchResult]
    has_match: bool = Field(description="False if no item is relevant, and the results are only the nearest.")
    query_labels: list[QueryLabel]
    corrected_text: str | None = Field(None, description="Present if a word of `text` was corrected.")


class SampleResponse(FacetedResponse):
    results: list[ItemSummary]


class WriteResponse(BaseModel):
    id: str
    items: int = Field(description="The item count after the write.")


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingsResponse(BaseModel):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: dict[str, int] = Field(description="Always zero: tokens are not counted.")


class FieldSummary(BaseModel):
    type: Literal["string", "number", "date", "boolean"]
    value_count: int = Field(description="The number of distinct values.")


class InfoResponse(BaseModel):
    model: str
    version: int
    run_id: str
    reference: str = Field(description="The model reference that the server follows.")
    problems: list[str] = Field(description="Why it lags behind the registry or the collection, if it does.")
    replica: str
    items: int
    edits: int = Field(description="The version of the collection. It increases with every commit.")
    labels: list[str]
    fields: dict[str, FieldSummary]
    queries: list[str] = Field(description="The query inputs that this model accepts.")
    has_focus: bool
    default_focus: float
    encoders: dict[str, str]
    index_recall: dict[str, float] = Field(description="Each approximate index's measured recall@10.")
    limits: dict[str, int]


class ErrorDetail(BaseModel):
    message: str
    type: str


class ErrorResponse(BaseModel):
    error: ErrorDetail

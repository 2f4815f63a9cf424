"""The fields of a search, and their limits."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from xmr.core.encoder_spec import Modality
from xmr.core.errors import UserError
from xmr.data.item import Features, Labels, Name, NonBlank

MAX_K = 1000
MAX_OFFSET = 10_000
MAX_FACETS = 50
MAX_TEXT_CHARACTERS = 20_000

Target = Literal["all", "image", "text"]
Text = Annotated[str, Field(min_length=1, max_length=MAX_TEXT_CHARACTERS), NonBlank]


class Selection(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    k: int = Field(default=10, ge=1, le=MAX_K, description="The number of results.")
    labels: Labels = Field(default_factory=list, description="Only items that have all of these labels.")
    filter: dict[str, Any] | None = Field(
        default=None, description='Only items that pass, such as {"year": {"$gte": 2012}}.'
    )
    facets: list[Name] = Field(
        default_factory=list, max_length=MAX_FACETS, description="Fields, or `labels`, to count values of."
    )


class Query(Selection):
    """A search, without its image, which each interface receives in its own way."""

    text: Text | None = None
    id: Name | None = Field(default=None, description="Search with this item's own image and text.")
    features: Features | None = Field(default=None, description="Search with an encoder's output.")
    modality: Modality | None = Field(
        default=None, description="The modality that `id` or `features` stands for."
    )
    target: Annotated[Target, BeforeValidator(lambda target: target or "all")] = Field(
        default="all", description="Match the whole item, or one modality alone."
    )
    focus: float | None = Field(
        default=None, ge=0, le=1, description="0 ranks by labels, 1 by the exact item."
    )
    ranking: Literal["embedding", "hash"] | None = Field(
        default=None, description="With `target` image or text, rank in this space alone."
    )
    offset: int = Field(default=0, ge=0, le=MAX_OFFSET, description="The number of results to skip.")
    negative_text: Text | None = Field(default=None, description="A text to move away from.")
    group_by: Name | None = Field(default=None, description="Return one result per value of this field.")
    min_relevance: float | None = Field(
        default=None, ge=0, le=1, description="Leave out results with a lower `relevance`."
    )
    explain: bool = Field(default=False, description="Return each signal's contribution to each score.")


def format_validation_error(error: ValidationError) -> str:
    """The first error, in one line."""
    first = error.errors(include_url=False, include_input=False)[0]
    field = str(first["loc"][0])[:100] if first["loc"] else "request"
    return f"Invalid {field}: {first['msg'].removeprefix('Value error, ')}."


def validate_fields[Schema: BaseModel](schema: type[Schema], **fields: Any) -> Schema:
    try:
        return schema(**fields)
    except ValidationError as error:
        raise UserError(format_validation_error(error)) from None

"""The settings that methods share, with their defaults. A method's own settings are in its file.

This module imports no PyTorch, so that a mistyped setting is rejected at once.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Count = Annotated[int, Field(ge=0)]
Size = Annotated[int, Field(ge=1)]
Width = Annotated[int, Field(ge=1, le=16384)]
Weight = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveGrid = Annotated[tuple[Positive, ...], Field(min_length=1)]
FractionGrid = Annotated[tuple[Fraction, ...], Field(min_length=1)]
Settings = dict[str, Any]


class Config(BaseModel):
    """The settings of every method."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    method: str
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    epochs: Count | None = 0
    keep: Literal["best", "last"] = "best"  # "best" holds out validation pairs if the dataset has none
    hash_bits: Annotated[int, Field(ge=0, le=1024, multiple_of=8)] = 0  # 0: no `hash` ranking
    hash_iterations: Count = 50  # of iterative quantization, for a method without a code loss


class RankingConfig(Config):
    """The `labels`, `item` and `default` rankings. Validation selects from each tuple."""

    heads: bool = True  # False leaves only the `embedding` ranking
    selection_queries: Size = 1000  # validation items that score each candidate
    selection_margin: Fraction = 0.5  # a tuple's first value wins within this / sqrt(items), relative

    # Label probabilities
    head_ridges: PositiveGrid = (30.0, 3.0, 300.0)  # of the linear head of a method without towers
    classifier_scores: bool = True  # use the method's own classifiers
    name_scores: bool = True  # use the similarity of features and label vectors
    rare_label_count: Positive = 10.0  # a label with n training items has rarity this / (this + n)
    stacking_ridge: Positive = 300.0  # regularizes the weights of these scores towards the head alone
    weak_stacking_ridge: Positive = 2.0  # for the head's temperature, and for labels without training items
    landmarks: Count = 1000  # the maximum number of cluster centres in the kernel; 0 for no kernel
    min_cluster_size: Size = 3  # distinct feature vectors in each centre
    kernel_directions: Count = 768  # the maximum number of random landmarks, beside the centres
    kernel_sharpness: Positive = 2.0
    kernel_ridges: PositiveGrid = (0.1, 0.5, 2.5)
    kernel_weights: FractionGrid = (0.5, 0.0, 0.25, 0.75, 1.0)
    kernel_min_coverage: Fraction = (
        0.33  # no kernel if the sample is a smaller fraction of the labelled items
    )

    # `labels`
    ranking_sets: Size = 1024  # the most frequent label sets
    ranking_extra_width: Count = 32  # beyond one dimension for each label
    # A factor on a set's logit, and the fraction of its prior to subtract. Reversed for exclusive labels.
    set_scalings: tuple[tuple[Positive, Fraction], ...] = ((1.0, 0.5), (1.0, 0.2), (1.5, 0.5), (1.5, 0.0))
    overlap_weights: FractionGrid = (0.2, 0.05, 0.02)  # of the Jaccard overlap, in descending order
    overlap_tolerance: Weight = 0.0005  # the validation mAP that a larger overlap weight may cost

    # `item`
    item_size: Width = 128
    item_ridges: PositiveGrid = (1.0, 0.01, 0.1, 10.0)
    residual_scale: Weight = 0.3  # the standard deviation of learned scores, relative to the encoders'
    residual_min_pairs: Size = 500
    residual_centring: Fraction = 0.5  # the fraction of each modality's mean that is subtracted

    # `default`; `focus_slope` and `focus_taus` are in standard deviations of the `item` score
    min_recall_fraction: Fraction = 0.98  # of the recall@10 of `item`
    min_item_recall: Fraction = 0.2  # below this recall@10, the default focus is 0
    recall_gallery_size: Size = 4000
    focus_slope: Weight = 0.005
    focus_taus: PositiveGrid = (0.8, 0.2, 0.4, 1.6)
    focus_weights: PositiveGrid = (0.03, 0.1, 0.3, 1.0, 2.0, 3.0, 5.0, 10.0, 30.0, 100.0, 1000.0)
    fallback_focus_weight: Weight = 2.0  # where the default focus is 0


class ClosedFormConfig(RankingConfig):
    epochs: Literal[0] = 0


class NetworkConfig(RankingConfig):
    """The settings of the methods that train two towers."""

    epochs: Size | None = None  # None: by the size of the dataset
    batch_size: Annotated[int, Field(ge=2)] | None = None  # across all workers; None: by the size too
    lr: Positive = 4e-3
    schedule: Literal["one_cycle", "constant"] = "one_cycle"
    weight_decay: Weight = 0.5
    averaging: Rate = 0.2  # the span of a running average of the weights, as a fraction of the run
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # auto: bfloat16 where the device has it

    standardize: bool = True
    image_layers: tuple[Width, ...] = (512,)  # hidden widths
    text_layers: tuple[Width, ...] = (512,)
    embedding_size: Width = 128
    dropout: Rate = 0.3
    noise: Weight = 1.0  # added to standardized features; scaled down for narrow features
    text_mlp: tuple[Width, ...] = ()  # layers before the text tower, trained on labels and then frozen
    text_mlp_epochs: Size = 10
    head_weight: Weight = 0.1

    @model_validator(mode="after")
    def _require_scaling_for_heads(self) -> Self:
        if self.heads and not self.standardize:
            raise ValueError("heads=true needs standardize=true")
        return self


class HashingConfig(NetworkConfig):
    """Towers with a code loss. With `hash_bits`, their output has that width in place of `embedding_size`."""

    code_scale: Positive = 8.0  # the squared norm of a relaxed code in the pairwise likelihood
    likelihood_offset: bool = True
    pairwise: Weight = 1.0
    quantization: Weight = 1.5  # only with `hash_bits`; it grows from 0 over the run


class LabelGraphConfig(NetworkConfig):
    label_vectors: str | None = None  # a GloVe or .mat file; None: the dataset's own
    label_vectors_hash: str | None = None  # filled in, so that a changed file makes a new run
    graph_width: Width = 64
    alpha: Weight = 0.5  # of the learned term in the label graph
    tau: Fraction = 0.4  # the minimum conditional co-occurrence of an edge
    p: Weight = 0.5  # the weight of such an edge


class LabelSetGraphConfig(LabelGraphConfig):
    beta: Weight = 0.5  # of the learned term in the label-set graph
    set_rank: Width = 16  # of that term
    max_sets: Size | None = 1024  # the most frequent label sets get a node; None: all of them
    set_loss: Literal["cross_entropy", "distance"] = "cross_entropy"


class AdversarialConfig(NetworkConfig):
    adversarial: Weight = 1.0  # of the discriminator's loss in the towers' objective
    k: Size = 5  # steps of the towers for each step of the discriminator
    discriminator_rate: Positive = 1.0  # times `lr`; SMCR's lambda
    discriminator_width: Width = 64
    logit_scale: Weight = 1.0  # of the label classifier, whose inputs have norm 1


# The base of each `paper` recipe: xmr's regularization, schedule and rankings are off.
PLAIN_CLOSED_FORM: Settings = {"heads": False, "keep": "last"}
PLAIN_NETWORK: Settings = PLAIN_CLOSED_FORM | {
    "precision": "float32",
    "schedule": "constant",
    "weight_decay": 0,
    "averaging": 0,
    "standardize": False,
    "dropout": 0,
    "noise": 0,
}
# For a method whose published sizes xmr does not have.
GENERIC_PAPER_RECIPE: Settings = PLAIN_NETWORK | {
    "image_layers": [1024],
    "text_layers": [512],
    "embedding_size": 256,
    "lr": 1e-4,
    "batch_size": 64,
    "epochs": 50,
}


def make_log_range(low: float, high: float) -> Settings:
    return {"low": low, "high": high, "log": True}


TOWER_SEARCH_SPACE: Settings = {
    "lr": make_log_range(1e-3, 1e-2),
    "weight_decay": make_log_range(0.05, 3.0),
    "dropout": {"low": 0.1, "high": 0.7},
    "noise": {"low": 0.2, "high": 1.6},
}

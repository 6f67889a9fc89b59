"""Outputs of query generators, assigners, heads and whole models."""

from typing import Any, NamedTuple

from torch import Tensor

from irvg_mm.structures.features import Heatmaps, VisualMap


class Candidates(NamedTuple):
    """The output of a `QuerySource`. The decoder predicts residuals to its boxes and logits."""

    features: Tensor  # (N, Q, C)
    boxes: Tensor  # (N, Q, 4), reference boxes
    logits: Tensor  # (N, Q), initial presence logits
    auxiliary: Any = None  # intermediate outputs for the `loss` of the query source
    token_logits: Tensor | None = None  # (N, Q, L), word match logits, on each word's last token
    member_logits: Tensor | None = None  # (N, Q), initial logits of being one of multiple targets


class PluralLogits(NamedTuple):
    """The output of `PluralHead`."""

    plural: Tensor  # (N,), whether the expression is plural
    member: Tensor  # (S, N, Q), whether a query is one of the targets, given that there are any


class DecoderOutput(NamedTuple):
    """The output of MFSD, in float32."""

    boxes: Tensor  # (S, N, Q, 4)
    logits: Tensor  # (S, N, Q), log odds of present against absent
    noise_logits: Tensor | None  # the same for the noise half of the mixture embedding
    candidates: tuple[Candidates, ...]  # one per query source
    plural_logits: PluralLogits | None = None


class Assignment(NamedTuple):
    """The matching of queries to ground-truth boxes. Both masks are False for an absent target."""

    box_index: Tensor  # (N, Q), into the G boxes; arbitrary where `is_positive` is False
    is_positive: Tensor  # (N, Q)
    is_spared: Tensor  # (N, Q), the ignore mask: queries that are neither positive nor negative
    weight: float = 1.0  # the loss weight of each query


class Detections(NamedTuple):
    """The output of one stage of `ClassFinder`. Boxes are normalized."""

    logits: Tensor  # (B, K, classes)
    boxes_xyxy: Tensor  # (B, K, 4), the refined boxes
    proposals_xyxy: Tensor  # (B, K, 4), the input boxes of the stage


class NetworkOutput(NamedTuple):
    """The output of `IRVGNetwork`, with one row per expression."""

    decoder_output: DecoderOutput
    heatmaps: Heatmaps | None
    fused_map: VisualMap  # the neck's output, on the grid of the image tower


class PredictionTensors(NamedTuple):
    """The predictions for N expressions. The field names are the output names of an ONNX export.

    Attributes:
        boxes: (N, 4), the best box.
        scores: (N,), the probability that a target is present.
        other_boxes: (N, Q, 4), the box of every query.
        other_scores: (N, Q), the probability that a query is an additional target, given that one
            is present. It is 0 for the best query and for rejected ones.
        own_scores: (N, Q), the probability that a query is the referred object.
        doubts: (N, L), the probability that a word mismatches the best box, on its last token.
    """

    boxes: Tensor
    scores: Tensor
    other_boxes: Tensor | None = None
    other_scores: Tensor | None = None
    own_scores: Tensor | None = None
    doubts: Tensor | None = None

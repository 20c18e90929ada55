"""The zero-one decompositions that are built on the members' most frequent vote."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ..._utils.choices import DEFINITIONS
from ..prepared import Kind, Terms

DEFAULT = "kohavi-wolpert"


@dataclass(frozen=True)
class Modes:
    """With p the distribution of votes and f of the class, m = argmax p and s = argmax f.

    Each field is averaged over the classes that tie for m and for s, so that their numbering cannot act.
    """

    loss: Tensor
    p_m: Tensor
    p_s: Tensor
    f_m: Tensor
    f_s: Tensor
    same: Tensor  # the probability that m is s


def kind_of(definition: str, noise_known: bool, unbiased: bool, soft: bool) -> Kind:
    if definition not in DEFINITIONS:
        raise ValueError(f"definition must be one of {', '.join(map(repr, DEFINITIONS))}, not {definition!r}")
    title = "zero-one" if definition == DEFAULT else f"zero-one ({definition})"
    signed = definition in ("domingos", "james", "kong-dietterich")
    most = 0.5 if definition == DEFAULT else 1.0
    limits = {
        "loss": (0.0, 1.0),
        "bias": (0.0, 1.0),
        "variance": (-1.0 if signed else 0.0, most),
        "noise": (-1.0 if definition == "domingos" else 0.0, most),
        "covariance": (-1.0, 1.0),
    }
    return Kind(
        title,
        noise_known=noise_known and definition not in ("kong-dietterich", "webb"),
        signed_variance=signed,
        estimate="unbiased" if unbiased else "plug-in",
        soft=bool(soft),
        limits=limits,
    )


def terms_of(definition: str, at: Modes) -> Terms:
    loss = at.loss
    bayes = 1 - at.f_s
    if definition == "domingos":
        raw = 1 - at.p_m
        return {
            "loss": loss,
            "bias": 1 - at.same,
            "variance": at.same - at.p_s,  # 1 − p_m where m is s, and −p_s elsewhere
            "noise": at.p_s - (1 - loss),
            "raw_variance": raw,
            "variance_on_unbiased": raw * at.same,
            "variance_on_biased": raw * (1 - at.same),
        }
    if definition == "james":
        return {"loss": loss, "bias": at.f_s - at.f_m, "variance": at.f_m - (1 - loss), "noise": bayes}
    if definition == "breiman":
        excess = loss - bayes
        return {"loss": loss, "bias": excess * (1 - at.same), "variance": excess * at.same, "noise": bayes}
    bias = (1 - at.f_m) * (at.p_m if definition == "webb" else 1)
    return {"loss": loss, "bias": bias, "variance": loss - bias}

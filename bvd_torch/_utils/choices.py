"""Names that the command line offers. Nothing here imports torch, so that ``--help`` is quick."""

# ``decompose.losses`` registers a ``LossSpec`` for each.
LOSSES = ["zero_one", "squared", "cross_entropy", "binary_cross_entropy", "poisson", "gaussian_nll"]

DEFINITIONS = ("kohavi-wolpert", "domingos", "james", "kong-dietterich", "breiman", "webb")

# Each output head, with its built-in training loss.
DEFAULT_LOSSES = {
    "logits": "cross_entropy",
    "probabilities": "cross_entropy",
    "values": "squared",
    "binary_logits": "binary_cross_entropy",
    "log_rate": "poisson",
    "gaussian": "gaussian_nll",
}

"""One batched step for a whole block of members."""

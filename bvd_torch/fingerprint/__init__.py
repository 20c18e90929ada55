"""Is this the same experiment? Descriptions of settings, code and behaviour, by which a sweep knows its results."""

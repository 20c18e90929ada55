"""Zero-one loss, under each of its definitions."""

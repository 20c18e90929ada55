"""The fused engine: a kernel takes each member of a dense net through many steps at once."""

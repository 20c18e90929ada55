"""A run, its file and its analyses. Nothing here imports training code."""

"""Fonts for the characters that matplotlib's own lacks, such as Chinese and Japanese."""

from __future__ import annotations

import warnings
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterable

    from matplotlib.artist import Artist

# Matplotlib's placeholder boxes. Where a text names this font, its characters raise no warning each.
_PLACEHOLDERS = "Last Resort"


def add_fallback_fonts(artists: Iterable[Artist]) -> None:
    """Give the texts of ``artists`` the installed fonts that they need, and warn once if there is none."""
    from matplotlib import font_manager, get_cachedir
    from matplotlib.text import Text

    texts = [text for artist in artists for text in artist.findobj(Text)]
    missing: set[str] = set()
    for text in texts:
        if not text.get_text().isascii():
            missing |= set(text.get_text()) - _characters(font_manager.findfont(text.get_fontproperties()))
    missing = {character for character in missing if character.isprintable()}
    if not missing:
        return

    fonts = font_manager.fontManager.ttflist
    placeholders = [font.name for font in fonts if font.name.startswith(_PLACEHOLDERS)]
    upright = {font.name: font.fname for font in fonts if font.style == "normal" and font.name not in placeholders}
    coverage = {name: missing & _characters(path) for name, path in upright.items()}
    families = []
    for name in sorted(coverage, key=lambda name: (-len(coverage[name]), "Sans" not in name, name)):
        if coverage[name] & missing:
            families.append(name)
            missing -= coverage[name]
    if missing:
        families += placeholders
        warnings.warn(
            f"no font that matplotlib knows has the characters {''.join(sorted(missing)[:10])!r}, so they are drawn "
            "as boxes. Install one (Noto Sans CJK for Chinese, Japanese and Korean), and delete matplotlib's list "
            f"of fonts, fontlist-*.json in {get_cachedir()}",
            stacklevel=2,
        )
    for text in texts:
        text.set_fontfamily([*text.get_fontfamily(), *families])


@lru_cache(maxsize=8)
def _characters(path: str) -> frozenset[str]:
    from matplotlib.ft2font import FT2Font

    with suppress(OSError, RuntimeError):  # matplotlib's list may name a font that has been removed
        return frozenset(map(chr, FT2Font(path).get_charmap()))
    return frozenset()

"""The visible text of a cell that holds HTML."""

from __future__ import annotations

import html
import re
from html.entities import html5

from selectolax.lexbor import LexborHTMLParser

# "width < 40" and "size <S>" are plain text, so markup needs an end tag or a tag that may lack one.
_MARKUP = re.compile(r"</[a-z][\w:-]*\s*>|<(?:br|hr|p|li|img|meta|div|span)(?:\s[^<>]*)?/?>|<!--", re.I)
_ENTITY = re.compile(r"&(?:[a-zA-Z][a-zA-Z0-9]{1,31}|#\d{1,7}|#[xX][0-9a-fA-F]{1,6});")
_BLOCK_TAG = re.compile(
    r"</?(?:p|div|br|hr|[uod]l|li|d[dt]|h[1-6]|table|t[rdh]|caption|blockquote|pre|section|article"
    r"|header|footer|aside|figure|figcaption|details|summary|address|center|option)\b",
    re.I,
)
_INVISIBLE_TAGS = ["style", "script", "title", "template", "noscript", "iframe", "svg"]


def decode_entities(text: str) -> str:
    """Only those with a semicolon: `html.unescape` alone turns "R&D&copy" into a copyright sign."""
    if "&" not in text:
        return text
    return _ENTITY.sub(_decode_entity, text).replace("\xa0", " ")


def _decode_entity(match: re.Match[str]) -> str:
    return html.unescape(match[0]) if "#" in match[0] else html5.get(match[0][1:], match[0])


def strip_html(text: str) -> str:
    """Plain text is returned unchanged."""
    if "<" not in text or not _MARKUP.search(text):
        decoded = decode_entities(text)
        if decoded == text or not _MARKUP.search(decoded):  # some exports escape their markup
            return decoded.strip()
        text = decoded
    document = LexborHTMLParser(_BLOCK_TAG.sub(r" \g<0>", text))
    document.strip_tags(_INVISIBLE_TAGS, recursive=True)
    return " ".join(document.text().split())

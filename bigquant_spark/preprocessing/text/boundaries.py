"""The positions at which a text may be cut. Position `index` is between `text[index - 1]` and `text[index]`."""

import re
import unicodedata

# Whitespace, and the characters of Chinese and Japanese, which have no spaces between words: radicals,
# punctuation, kana, ideographs and full-width punctuation.
_SEPARATOR = (
    r"[\s\u200b\u2e80-\u2fdf\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff01\uff08\uff09\uff0c\uff1a\uff1b\uff1f"
    r"\uff61-\uff9f\U00020000-\U0003ffff]"
)
_WORD_BOUNDARY = rf"(?:(?<={_SEPARATOR})(?=.)|(?={_SEPARATOR}))"
_LAST_WORD_BOUNDARY_PATTERN = re.compile(f".*{_WORD_BOUNDARY}", re.DOTALL)
_WORD_START_PATTERN = re.compile(rf"{_WORD_BOUNDARY}(?=\S)", re.DOTALL)

_ZERO_WIDTH_JOINER = "\u200d"
# The characters that extend a grapheme cluster but are not marks: joiners, Thai and Lao AM, Hangul vowel and final
# jamo, half-width voicing marks, emoji modifiers and tags.
_EXTENDER_PATTERN = re.compile(
    r"[\u200c\u200d\u0e33\u0eb3\u1160-\u11ff\uff9e\uff9f\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f]"
)
_REGIONAL_INDICATORS = "".join(map(chr, range(0x1F1E6, 0x1F200)))


def find_last_word_boundary(text: str, start: int, end: int) -> int | None:
    """The last boundary of a word that is after `start`, and at or before `end`."""
    if end == len(text):
        return end if end > start else None
    while end > start and (match := _LAST_WORD_BOUNDARY_PATTERN.match(text, start + 1, end + 1)):
        if not _is_inside_cluster(text, match.end()):
            return match.end()
        end = match.end() - 1
    return None


def find_first_word_start(text: str, start: int, end: int) -> int:
    """The first start of a word from `start` to before `end`, or `end` if there is none."""
    for match in _WORD_START_PATTERN.finditer(text, start, end):
        if not _is_inside_cluster(text, match.start()):
            return match.start()
    return end


def find_last_character_boundary(text: str, start: int, end: int) -> int:
    """The last position after `start`, and at or before `end`, that splits no grapheme cluster; otherwise `end`."""
    for index in range(end, start, -1):
        if index == len(text):
            return index
        if not _is_inside_cluster(text, index) and not _is_inside_flag(text, start, index):
            return index
    return end


def _is_inside_cluster(text: str, index: int) -> bool:
    previous, character = text[index - 1], text[index]
    if previous in "\r\n":
        return previous + character == "\r\n"
    is_extender = unicodedata.category(character).startswith("M") or _EXTENDER_PATTERN.match(character)
    return bool(is_extender) or (previous == _ZERO_WIDTH_JOINER and not character.isspace())


def _is_inside_flag(text: str, start: int, index: int) -> bool:
    """A flag is two regional indicators, counted from `start` at the earliest."""
    if text[index] not in _REGIONAL_INDICATORS:
        return False
    preceding = text[start:index]
    return (len(preceding) - len(preceding.rstrip(_REGIONAL_INDICATORS))) % 2 == 1

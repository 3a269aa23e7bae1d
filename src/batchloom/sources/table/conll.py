"""Tagged text with a token a line and a blank line after each sentence, as CoNLL and CoNLL-U files have it.

Any character may be a token there, so # starts no comment by itself, and a quote opens no cell that spans lines.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from batchloom.sources.table.delimited import Dialect, Wanted, find_places
from batchloom.sources.table.written import MAX_CSV_ROW, Recut, Text, Written, ending_of

log = logging.getLogger(__name__)

_ENDINGS = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_COMMENT = re.compile(r"#\s*[\w.-]+( id)? =( |$)|# (id|newdoc|newpar)\b")
_NO_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's ids of a contraction, whose words follow, and of an elided word
_SEVERAL = re.compile(r"\S\s+\S|^\[.+\]$")
_DOCUMENT = "-DOCSTART-"
_TOP = 1000  # lines that show how the file is cut


@dataclass(frozen=True)
class Tagging:
    """The columns that show whether a file has a token a line, or a sentence."""

    token: str
    tag: str | None
    expected: bool = False  # whether the training file had a token a line
    asked: bool = True  # whether the task is known to be tagging


@dataclass(frozen=True, kw_only=True)
class _Tokens(Recut):
    """A delimiter of "" stands for any run of spaces and tabs."""

    width: int = 1
    numbered: bool = False  # as CoNLL-U is

    def cut(self, line: str) -> list[str]:
        if self.delimiter and (self.delimiter in line or self.width == 1):
            return super().cut(line)
        return re.findall(r"[^ \t]+", line)

    def rows(self) -> Iterator[list[str] | None]:
        between = True
        for line in Text.lines(self):
            cells = self.cut(line.removesuffix("\n"))
            while len(cells) > self.width and not cells[-1].strip():
                cells.pop()
            if not any(map(str.strip, cells)) or line.startswith(_DOCUMENT):
                between = True
                yield []
            elif (between and self._is_comment(line, cells)) or (self.numbered and _NO_WORD.fullmatch(cells[0])):
                yield None
            else:
                between = False
                yield cells

    def _is_comment(self, line: str, cells: list[str]) -> bool:
        if not line.startswith("#"):
            return False
        cut_by_delimiter = self.width == 1 or self.delimiter in line
        return len(cells) != self.width or not cut_by_delimiter or _COMMENT.match(line) is not None


def warn_if_named_as_tagged(path: Path) -> None:
    """For a file that is about to be read as a plain table, with no task given."""
    if ending_of(path) in _ENDINGS:
        log.warning(
            "%s is named like tagged text, but no column is given as tokens, so each line counts as a row by itself. "
            "To tag its sentences, name the words and the tags, as in header=false tokens=0 target=-1. Otherwise set "
            "task to classification or regression.",
            path.name,
        )


def find_sentences(
    path: Path, written: Written, wanted: Wanted, tagging: Tagging
) -> tuple[Dialect, list[int], np.ndarray] | None:
    """Return the dialect, the wanted columns' positions and each row's sentence, or None for another kind of table.

    A file has a token a line if a blank line stands between two rows, no row has several tags, and most have one token.
    """
    if (text := _find_tokens(path, written)) is None:
        return None
    # Any other file may be a table of words to classify, with stray blank lines.
    meant = tagging.asked or text.numbered or ending_of(path) in _ENDINGS or not (text.delimiter or written.format)
    if text.numbered and text.width == len(_CONLLU) and written.header is True:
        written = Written(None, _CONLLU, written.encoding, None, None)
    try:
        dialect, places = find_places(text, "\t", written, wanted)
    except ValueError:
        top = list(islice(text.rows(), _TOP))
        single = not any(_SEVERAL.search(cell) for cells in top for cell in cells or ())
        if text.numbered or (meant and single and text.width > 1 and tagging.tag and [] in top[1:-1]):
            raise
        return None
    place = dict(zip(wanted.names, places, strict=True))
    rows = islice(text.rows(), dialect.skip, None)
    # Without tags, only the tokens can tell. A few of those do hold a space.
    share = 0.5 if tagging.tag or tagging.expected else 0
    sentences = _number_sentences(rows, place[tagging.token], place[tagging.tag] if tagging.tag else None, share)
    if not sentences or not (sentences[-1] or tagging.expected or text.numbered):
        return None
    if meant:
        return dialect, places, np.array(sentences)
    if sentences[-1] + 1 < len(sentences):
        log.warning(
            "%s has one token a row, and blank lines between rows. If those end sentences, set task=tagging. Otherwise "
            "set task to classification or regression.",
            path.name,
        )
    return None


def _number_sentences(rows: Iterable[list[str] | None], token: int, tag: int | None, share: float) -> list[int]:
    """Return each row's sentence, or nothing if a row has several tags, or over that share have several tokens."""
    sentences: list[int] = []
    sentence = several = 0
    for cells in rows:
        if cells:
            several += bool(_SEVERAL.search("".join(cells[token : token + 1])))
            if several > share * max(len(sentences), _TOP) or (
                tag is not None and _SEVERAL.search("".join(cells[tag : tag + 1]))
            ):
                return []
            sentences.append(sentence)
        elif cells is not None and sentences:
            sentence = sentences[-1] + 1
    return sentences if several <= share * len(sentences) else []


def _find_tokens(path: Path, written: Written) -> _Tokens | None:
    """Cut at the delimiter that gives most lines the same number of columns."""
    text = _Tokens(path, written.encoding, MAX_CSV_ROW, delimiter="\t", quoted=written.quoted is True)
    lines = (line.removesuffix("\n") for line in Text.lines(text) if line.strip())
    top = list(islice((line for line in lines if not line.startswith(("#", _DOCUMENT))), _TOP))
    delimiters = [written.delimiter] if written.delimiter else [""] if written.format == "spaces" else [*"\t,;|", ""]
    # Between tabs, only a writer of CSV quotes cells. It shows by quoting most of them, or by how it spells a quote.
    by_a_writer = 2 * sum(line.count('"') > 1 for line in top) > len(top) or any('""""' in line for line in top)
    best, most = None, len(top) // 2
    for delimiter in delimiters if top else ():
        quoted = bool(delimiter.strip() or (delimiter and by_a_writer)) if written.quoted is None else written.quoted
        tried = replace(text, delimiter=delimiter, quoted=quoted)
        width, alike = Counter(len(tried.cut(line)) for line in top).most_common(1)[0]
        if width > 1 and alike > most:
            numbered = width >= len(_CONLLU) and re.fullmatch(r"1(-\d+)?", tried.cut(top[0])[0]) is not None
            best, most = replace(tried, width=width, numbered=numbered), alike
    return best or (text if top else None)

"""Parse block lists: plain lists and tables of domains and URLs, hosts, Adblock and dnsmasq files.

Every line is understood or refused, since a line that is misread would silently block nothing.
"""

import codecs
import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize
from urllib.parse import unquote

from smokyquartz.core.errors import QuartzError
from smokyquartz.data.dedup.urls import query_parameters

_URL = re.compile(
    r"""(?:(?:[a-z][a-z0-9+.-]*:)?//)? (?:[^/@?#]*@)? (\[[^\]/]*\]|[^/:?#]*) (?::\d*)?
    ([^?#]*) (?:\?([^#]*))? (?:\#!?(/[^?]*))?""",
    re.VERBOSE,
)
_DOMAIN = r"(?:[\w-]+\.)+[^\W\d_][\w-]+"
# Nearly all lines of a list of millions have one of these forms, and need no further parsing.
_COMMON_LINE = re.compile(rf"(?:(?:0\.0\.0\.0|127\.0\.0\.1) )?({_DOMAIN})|\|\|({_DOMAIN})\^", re.A)
_ENTRY = re.compile(
    rf"""(?:(?:[a-z][a-z0-9+.-]*:)?//(?:[^/@\s]*@)?)?
    (?:(?:\*?\.)?{_DOMAIN} | \*?\.[^\W\d_][\w-]+ | \d{{1,3}}(?:\.\d{{1,3}}){{3}}(?!/\d\d?$)
       | \[[\da-f:]+\])
    \.? (?::\d+)? (?:[/?\#][^\s*]*)?""",
    re.VERBOSE,
)
_COMMENT = re.compile(r"^\ufeff?(?:[!#]|\[adblock|[\s,;]*$).*|\s#(?:\s.*|[^\t,;]*)$")
_ELEMENT_HIDING = re.compile(r"[\w.,*~-]+(?:#@?[?$%]{0,2}#|\$@?\$)")
_ADBLOCK = re.compile(r"(@@)?\|\|([^$^|]+?)(?:\^\|?|(?<=/)\*)?(?:\$(.+))?")
# Adblock options that leave a rule applying to a page, and those that limit it to what pages embed.
_PAGE_OPTIONS = {"all", "document", "doc", "important"}
_EMBEDDED_OPTIONS = {
    *("third-party", "3p", "script", "image", "stylesheet", "css", "object", "xmlhttprequest"),
    *("xhr", "subdocument", "frame", "ping", "websocket", "webrtc", "font", "media", "other"),
    *("popup", "elemhide", "generichide", "genericblock"),
}
_DNSMASQ = re.compile(r"(address|server|local)=/(.+)/([^/]*)")
_ENTRY_COLUMN = re.compile(
    r"(?:.*[ _])?(?:url|link|domain|host|(?:web)?site|网址|链接|域名|网站)(?:[ _]?name)?s?"
)
_MAX_LISTED = 3


class UrlParts(NamedTuple):
    """A URL or an entry, in lower case and with its escapes decoded."""

    host: str
    segments: tuple[str, ...] = ()  # of the path, and of a `#/route` after it
    parameters: frozenset[str] = frozenset()  # `name=value`, without those for tracking


class ListLine(NamedTuple):
    """The entries of one line. A line with none is understood, and blocks no page."""

    entries: list[UrlParts]
    allows: bool = False  # whether they are exceptions to the list's other entries


class _LineError(Exception):
    """A line that is not understood. Its message says why."""


def split_url(url: str) -> UrlParts:
    """Split a URL, whose scheme is optional. The host is given in its ASCII (IDNA) form."""
    ((host, path, query, route), *_) = _URL.findall(url.strip().lower())
    host = host.lstrip("*").strip(".")
    if not host.isascii():
        with suppress(UnicodeError):
            host = host.encode("idna").decode()
    return UrlParts(
        host,
        tuple(_unescape(segment) for segment in (path + route).split("/") if segment),
        frozenset(map(_unescape, query_parameters(query))),
    )


def read_list(path: Path) -> Iterator[ListLine]:
    """Parse a file in UTF-8, or in UTF-16 with a byte order mark."""
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig") as lines:
            yield from _parse_lines(lines, path)
    except UnicodeError as error:
        raise QuartzError(f"The block list {path} is not UTF-8. Save it as UTF-8.") from error


def parse_urls(urls: Iterable[str], source: str) -> Iterator[ListLine]:
    """Parse the recipe's `block_urls`, where each item is one entry."""
    for url in urls:
        try:
            yield _adblock(line := url.strip().lower()) or ListLine([_entry(line)])
        except _LineError as error:
            raise QuartzError(f"{source}.block_urls: {url!r} {error}.") from None


def _parse_lines(lines: Iterable[str], path: Path) -> Iterator[ListLine]:
    """Parse the lines that are not comments, and then raise if any was not understood."""
    table, errors, failures = _Table(is_csv=path.suffix.lower() == ".csv"), list[str](), 0
    for number, raw in enumerate(lines, 1):
        line = raw.strip().lower()
        if common := _COMMON_LINE.fullmatch(line):
            table.has_rows = True
            yield ListLine([UrlParts(common[1] or common[2])])
        elif line := _COMMENT.sub("", line).strip():
            try:
                if parsed := _adblock(line) or _dnsmasq(line) or _hosts(line) or table.row(raw):
                    yield parsed
            except _LineError as error:
                if (failures := failures + 1) <= _MAX_LISTED:
                    errors.append(f"{path}, line {number}: {raw.strip()[:80]!r} {error}.")
    if errors:
        more = [f"{failures - len(errors):,} more are not understood."] * (failures > len(errors))
        fix = "In a block list, write a domain or a URL on each line, and put # before any other."
        raise QuartzError("\n".join([*errors, *more, fix]))


def _unescape(text: str) -> str:
    return unquote(text, errors="backslashreplace").lower()


def _is_entry(text: str) -> bool:
    return bool(_ENTRY.fullmatch(normalize("NFC", text)))  # `\w` has no combining marks


def _entry(text: str) -> UrlParts:
    if not _is_entry(text):
        raise _LineError(
            "has a wildcard or a pattern, which is not supported"
            if re.search(r"[*^]|^/.*/$", text)
            else "is not a domain or a URL"
            + f" (for a top-level domain, write .{text})" * text.isalpha()
        )
    return split_url(text)


def _adblock(line: str) -> ListLine | None:
    """Parse `||host/path^$options`, an exception with `@@`, or an element hiding rule."""
    if _ELEMENT_HIDING.match(line):
        return ListLine([])
    if not line.startswith(("|", "@@")):
        return None
    rule = _ADBLOCK.fullmatch(line)
    options = {*rule[3].split(",")} if rule and rule[3] else set()
    if options & _EMBEDDED_OPTIONS and not options & {"all", "document", "doc"}:
        return ListLine([])
    if unknown := options - _PAGE_OPTIONS - _EMBEDDED_OPTIONS:
        raise _LineError(f"has the Adblock option '{min(unknown)}', which is not supported")
    if not rule or rule[2].endswith("."):  # `||ads.` matches the start of any host name
        raise _LineError("is an Adblock pattern, and only `||domain^` and `||domain/path` are read")
    # After `||`, a single label is a top-level domain.
    return ListLine([_entry(rule[2] if "." in rule[2] else f".{rule[2]}")], allows=bool(rule[1]))


def _dnsmasq(line: str) -> ListLine | None:
    """Parse `address=/a/b/ip`, `local=/a/` and `server=/a/`, or the exception `server=/a/#`."""
    if not (match := _DNSMASQ.fullmatch(line)):
        return None
    option, domains, target = match.groups()
    forwards = option != "address" and bool(target)
    if forwards and target != "#":
        raise _LineError("sends its domains to another DNS server, and does not block them")
    entries = [_entry(name if "." in name else f".{name}") for name in domains.split("/")]
    return ListLine(entries, allows=forwards)


def _hosts(line: str) -> ListLine | None:
    """Parse an address followed by names. Local names, such as `localhost`, are skipped."""
    address, *names = line.partition("#")[0].split()
    try:
        is_public = (parsed := ip_address(address)).is_global and not parsed.is_multicast
    except ValueError:
        return None
    domains = [name for name in names if "." in name and name != address]
    if not names or (is_public and not domains):  # the address is the entry
        return ListLine([UrlParts(address if parsed.version == 4 else f"[{address}]")])
    return ListLine([*map(_entry, domains)])


class _Table:
    """Finds the entry in each row of a list that may have other columns, and a header."""

    def __init__(self, is_csv: bool) -> None:
        self.has_rows = False
        self._is_csv = is_csv
        self._delimiter: str | None = None
        self._column: int | None = None  # the one that the header names

    def row(self, raw: str) -> ListLine | None:
        """Parse a row. Returns None for the header."""
        line = _COMMENT.sub("", raw.rstrip().lower())
        cells, is_first = self._cells(line), not self.has_rows
        entries = [cell for cell in cells if _is_entry(cell)]
        if is_first and not entries:
            named = [n for n, cell in enumerate(cells) if _ENTRY_COLUMN.fullmatch(cell)]
            if named:
                # Of a URL and its domain, the URL is the entry.
                self._column = min(
                    named, key=lambda n: not re.search("url|link|网址|链接", cells[n])
                )
                self.has_rows = True
                return None
        self.has_rows |= bool(entries)
        if self._column is not None:
            return ListLine([_entry("".join(cells[self._column : self._column + 1]))])
        if len(entries) > 1:
            raise _LineError("has several domains, and no header says which column to block")
        if len(cells) > 2 and not self._delimiter and entries != cells[:1]:
            raise _LineError("is not a domain or a URL")  # but perhaps a sentence that names one
        return ListLine([_entry(entries[0] if entries else line.strip())])

    def _cells(self, line: str) -> list[str]:
        if not self._delimiter:
            found = re.search(r"\t", line.strip()) or re.search(r"[,;|]", line)
            if found and not self._is_csv and _is_entry(line.strip()):
                if self.has_rows:  # of one column, so this is a URL with a comma in it
                    return [line.strip()]
                raise _LineError(
                    "may be one URL or several columns. Add a header row, such as `url`"
                )
            if found and self._column is not None and not self._is_csv:
                return [line.strip()]  # the header had one column
            self._delimiter = found[0] if found else None
        if not self._delimiter or self._delimiter not in line:
            return [cell.strip('"') for cell in line.split()]
        (cells,) = csv.reader([line], delimiter=self._delimiter, skipinitialspace=True)
        return [cell.strip() for cell in cells]

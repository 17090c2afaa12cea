"""URL normalisation, which decides when two URLs name the same page."""

import re
from urllib.parse import unquote

_URL = re.compile(
    r"""(?:(?:https?:)?//)? (?:[^/?#@]*@)? (?:www\.)?
    (?=[^/?#:\s]*(?::\d+)?/)  # Without this, a host of many dots and no path takes quadratic time.
    (?P<host>[^/?#:\s]+\.[^/?#:\s]+?) \.? (?::(?:80|443)|(?P<port>:\d+))?
    (?P<path>/[^?#]*) (?:\?(?P<query>[^#]*))? (?:\#(?P<route>[!/].*)|\#.*)?""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
# Only query keys that never select a page are listed. `from`, `ref` and `source` sometimes do.
_TRACKING = re.compile(
    r"(?:utm_\w+|[dg]clid|[gw]braid|fbclid|msclkid|yclid|twclid|igshid|mc_[ce]id|_ga|_gl|_hsenc"
    r"|_hsmi|mkt_tok|spm|spm_id_from|vd_source|share_(?:source|medium|token)|bd_vid)(?:=|$)",
    re.IGNORECASE,
)


def normalise_url(url: str) -> str | None:
    """Return the canonical form of a URL, or None if it does not identify a single page."""
    # A real URL has no `<`. It starts a PII mask, and masking can make different URLs equal.
    if "<" in url or not (parts := _URL.fullmatch(url.strip())):
        return None
    host, port, path, query, route = parts.groups("")
    if not (path := path.rstrip("/")):
        return None
    pieces = [host.lower() + port, path, route]
    if query:
        pieces += sorted(query_parameters(query), key=lambda pair: pair.partition("=")[0])
    # Escapes that are not UTF-8, such as those of GBK, must stay different from each other.
    return unquote("\0".join(pieces), errors="backslashreplace")


def query_parameters(query: str) -> list[str]:
    """Split a query into `name=value` pairs, without those that only track the visitor."""
    return [pair for pair in query.split("&") if pair and not _TRACKING.match(pair)]

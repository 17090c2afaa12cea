"""Show where each source's files, records and bytes went, as a table and as notes.

The summaries in the terminal, the report, the data card and the explorer all take these from here.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rich.filesize import decimal

from smokyquartz.core.amounts import format_percent, pluralize
from smokyquartz.core.store.erasures import ErasureRecord
from smokyquartz.core.store.facts import CleanSourceFacts, DedupSourceFacts, Json
from smokyquartz.data.readers.accounting import (
    BEYOND_LIMIT,
    DAMAGED,
    EMPTY,
    HIDDEN,
    LINK,
    METADATA,
    OTHER_SPLIT,
    SKIPPED_LIST,
    ReadAccount,
    SourceAccount,
    format_share,
    lost_bytes,
    source_account,
)
from smokyquartz.reporting.tables import Table

_MAX_LISTED = 4  # layouts, fields or damaged files, per source
_MAX_CAUSES = 3
_NOTABLE_SHARE = 0.05  # Skipped files that are this share of a source's bytes get a warning.
_MIN_SCORED_SHARE = 0.9  # Below this share of scored documents, there is a warning.

# The losses in reading that get a warning, with what to do about each.
_UNREAD_ADVICE = {
    "unreadable": "",
    "too_large": "To read them, raise `max_record_mb`.",
    "too_deep": "",
}
_UNREAD_LABELS = {BEYOND_LIMIT: "beyond `limit`", DAMAGED: "in damaged files"}
_STEP_LABELS = {
    "removed": "Removed by rules",
    "edited": "Cut by edits",
    "deduplicated": "Removed as copies or benchmark items",
}


class Note(NamedTuple):
    """One statement about a source."""

    text: str  # without its full stop, which follows `files`
    is_warning: bool = False
    advice: str = ""
    files: str = ""  # the first few that it is about

    def for_owner(self) -> str:
        """Word it for the terminal and the explorer."""
        return f"{self.text}{self.files and f': {self.files}'}. {self.advice}".strip()

    def for_sharing(self) -> str:
        """Word it for the report and the cards, which name no file that was not read."""
        return f"{self.text}."


def source_accounts(
    cleaned: Mapping[str, CleanSourceFacts], corpus: Mapping[str, DedupSourceFacts]
) -> dict[str, SourceAccount]:
    """Return each source's account, up to the corpus if dedup has run."""
    return {name: source_account(source, corpus.get(name)) for name, source in cleaned.items()}


def kept_share(accounts: Iterable[SourceAccount]) -> str:
    """Format the share of all raw text that is kept. It is "100%" only if each source's is."""
    accounts = [*accounts]
    share = format_share(sum(a.kept_bytes for a in accounts), sum(a.raw_bytes for a in accounts))
    return "99%" if share == "100%" and {a.kept_share for a in accounts} != {share} else share


def source_notes(name: str, source: CleanSourceFacts, account: SourceAccount) -> Iterator[Note]:
    """Yield what was skipped, not read, inferred or blocked in a source of a run."""
    yield from reading_notes(name, source["reading"])
    yield from _unread_notes(name, source, account)
    yield from _block_list_notes(name, source)
    rules = [rule for rules in source.get("rules", {}).values() for rule in rules]
    uses_score = any(rule["signal"] in ("score", "score_rank") for rule in rules)
    if uses_score and 0 < source["kept_scored"] < _MIN_SCORED_SHARE * source["kept"]:
        count = source["kept"] - source["kept_scored"]
        yield Note(f"{name}: {count:,} have no score, so no rule on it applies to them", True)


def reading_notes(name: str, reading: Json) -> Iterator[Note]:
    """Yield what the summary of a source's reading, or of a sample's, has to call out."""
    if "inferred_kinds" in reading:
        # Imported here, since it loads the text kernels, which a summary otherwise does without.
        from smokyquartz.data.readers.kinds import describe_inferred_kinds

        for line in describe_inferred_kinds(reading):
            statement, _, advice = line.rpartition(". ")
            yield Note(f"{name}: {statement}", advice=advice)
    yield from _skipped_notes(name, reading)
    if damaged := reading["damaged"]:
        problems = _first_few(
            [f"{file} {text.rstrip('.')}" for file, text in damaged.items()], "; "
        )
        count = pluralize(len(damaged), "damaged file")
        yield Note(f"{name}: kept what is readable of {count}", True, files=problems)
    if unused := reading.get("unused_fields"):
        fields = _first_few([f"{key} ({pluralize(n, 'document')})" for key, n in unused.items()])
        advice = "To read a field of a record, name it in `text`."
        yield Note(f"{name}: these fields are not in the text: {fields}", True, advice)


def layout_note(name: str, reading: Json) -> Note:
    """Say which layouts a source was read as."""
    revision = f", at revision {reading['revision'][:12]}" if "revision" in reading else ""
    return Note(f"{name}: read as {_first_few([*reading['layouts']])}{revision}")


def heavy_loss_note(name: str, account: SourceAccount) -> Note | None:
    """Name the main causes, if a source lost over half of what `limit` and `split` let through."""
    causes, raw, by_cleaning = Counter[str](), account.raw_bytes, 0
    for loss in account.losses:
        if loss.reason in (BEYOND_LIMIT, OTHER_SPLIT):
            raw -= loss.bytes
        else:
            causes["skipped files" if loss.step == "skipped" else loss.reason] += loss.bytes
            by_cleaning += loss.bytes * (loss.step not in ("skipped", "unread"))
    if 2 * account.kept_bytes >= raw:
        return None
    listed = ", ".join(
        f"{cause} {format_share(size, raw)}"
        for cause, size in causes.most_common(_MAX_CAUSES)
        if size >= 0.005 * raw
    )
    advice = "If that is too much, check its kind, or change those rules and edits."
    return Note(
        f"{name} lost {format_share(raw - account.kept_bytes, raw)} of its text: {listed}",
        True,
        advice if 2 * by_cleaning >= causes.total() else "",
    )


def erasure_note(erasures: Sequence[ErasureRecord]) -> Note:
    """Say that records were erased, without naming them."""
    return Note(
        f"Records were erased on request {pluralize(len(erasures), 'time')}, last on "
        f"{erasures[-1]['date'][:10]}. Counts are as they were built, and a model that was "
        "trained before then may have seen the text"
    )


def skipped_files(accounts: Iterable[SourceAccount]) -> int:
    """Count the files that `SKIPPED_LIST` has."""
    return sum(loss.files for account in accounts for loss in account.losses)


def account_table(accounts: Sequence[SourceAccount]) -> Table:
    """Tabulate where all files, records and bytes of these sources went."""
    raw = sum(account.raw_bytes for account in accounts)
    is_complete = all(account.files is not None for account in accounts)

    def row(label: str, files: int, records: int, size: int) -> list[str]:
        counts = (f"{count:,}" if count else "" for count in (files, records))
        if size < 0:  # Masks can be longer than what they replace.
            return [label, *counts, f"−{decimal(-size)}", ""]
        return [label, *counts, decimal(size), format_percent(size / max(raw, 1))]

    totals: dict[str, Counter[str]] = {}
    steps = ["skipped", "unread", *_STEP_LABELS]
    losses = (loss for account in accounts for loss in account.losses)
    for loss in sorted(losses, key=lambda loss: steps.index(loss.step)):
        label = _STEP_LABELS.get(loss.step) or (
            f"Skipped as {loss.reason}"
            if loss.step == "skipped"
            else f"Not read: {_UNREAD_LABELS.get(loss.reason, loss.reason)}"
        )
        amounts = {"files": loss.files, "records": loss.records, "size": loss.bytes}
        totals.setdefault(label, Counter()).update(amounts)
    files = sum(account.files or 0 for account in accounts) * is_complete
    records = sum(account.records for account in accounts)
    kept = sum(a.kept_records for a in accounts), sum(a.kept_bytes for a in accounts)
    return Table(
        [""],
        ["Files", "Records", "Size", "Share"],
        [row("Raw", files, records, raw), *(row(label, **n) for label, n in totals.items())],
        total=row("Kept", 0, *kept),
        caption="What became of the raw text. " + _explain_raw_size(accounts, is_complete),
    )


def _explain_raw_size(accounts: Sequence[SourceAccount], is_complete: bool) -> str:
    if not is_complete:
        return "An earlier release made this run, and did not measure what it left unread."
    overhead = sum((Counter(account.overhead) for account in accounts), Counter[str]())
    parts = [f"less {decimal(size)} ({reason})" for reason, size in overhead.most_common()]
    if added := sum(account.added_bytes for account in accounts):
        parts.append(f"plus {decimal(added)} that reading added, such as a template's text")
    size = decimal(sum(account.input_bytes for account in accounts))
    where = f" The run's {SKIPPED_LIST} lists the skipped files." * bool(skipped_files(accounts))
    return f"{', '.join([f'It is the {size} of the unpacked files', *parts])}.{where}"


def _first_few(items: Sequence[str], separator: str = ", ") -> str:
    more = f" and {len(items) - _MAX_LISTED:,} more" if items[_MAX_LISTED:] else ""
    return separator.join(items[:_MAX_LISTED]) + more


def _skipped_notes(name: str, reading: Json) -> Iterator[Note]:
    account: ReadAccount | None = reading.get("account")
    for reason, (count, *files) in reading["skipped"].items():
        if reason == HIDDEN:
            continue
        amount, is_notable = pluralize(count, "file"), False
        if account and reason not in (LINK, EMPTY) and (counts := account["skipped"].get(reason)):
            amount += f" ({decimal(counts['bytes'])})"
            raw = account["text"] + lost_bytes(account).total()
            is_notable = reason != METADATA and counts["bytes"] >= _NOTABLE_SHARE * raw
        advice = "To read a file, name it." if is_notable else ""
        if reason == OTHER_SPLIT:
            is_notable, advice = True, 'To read them too, set `split = "all"` (--split all).'
        others = f" and {count - len(files):,} more" if count > len(files) else ""
        names = ", ".join(files) + others
        yield Note(f"{name}: {amount} skipped as {reason}", is_notable, advice, names)


def _unread_notes(name: str, source: CleanSourceFacts, account: SourceAccount) -> Iterator[Note]:
    for loss in account.losses:
        if loss.step == "unread" or (loss.step == "removed" and loss.reason in _UNREAD_ADVICE):
            size = f" ({decimal(loss.bytes)})" if loss.bytes else ""
            if loss.records:
                text = f"{loss.records:,} {loss.reason}{size}, listed in removed/"
            else:
                label = _UNREAD_LABELS.get(loss.reason, f"as {loss.reason}")
                text = f"{decimal(loss.bytes)} not read, {label}"
            is_expected = loss.reason in (BEYOND_LIMIT, "not_a_page")
            yield Note(f"{name}: {text}", not is_expected, _UNREAD_ADVICE.get(loss.reason, ""))
    unread = source["reading"]["skipped"] or source["removed"].keys() & _UNREAD_ADVICE
    if account.files is None and unread:
        yield Note(f"{name}: its shares are of the text that an earlier release read")


def _block_list_notes(name: str, source: CleanSourceFacts) -> Iterator[Note]:
    if not (blocking := source.get("blocking")):
        return
    for counts in blocking["lists"]:
        entries = f"{counts['entries']:,} {'entry' if counts['entries'] == 1 else 'entries'}"
        ignored = f", besides {pluralize(counts['ignored'], 'line')} that block no page"
        yield Note(
            f"{name}: {counts['name']} has {entries}{ignored * bool(counts['ignored'])}, "
            f"and matched {pluralize(counts['documents'], 'document')}"
        )
    if unchecked := source["records"] - blocking["with_url"]:
        yield Note(
            f"{name}: {unchecked:,} of {pluralize(source['records'], 'record')} could not be "
            "checked against the block lists, for lack of a URL",
            True,
        )

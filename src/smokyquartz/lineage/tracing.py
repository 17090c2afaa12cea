"""From a text to its spans, their passages, and the steps that trained on those."""

from collections.abc import Sequence

from smokyquartz.index.reader import Part
from smokyquartz.lineage.exposure import Document, Exposure, Moment
from smokyquartz.lineage.hiding import Cut, passages
from smokyquartz.lineage.hits import Finder, Place
from smokyquartz.lineage.results import Hit, Span, Trace
from smokyquartz.lineage.spans import Query, Wanted, best_spans
from smokyquartz.schema import TRAIN
from smokyquartz.text.kernel import Offsets

_CONTEXT_BYTES = 150


class Tracer:
    """With a `checkpoint`, only what had been trained on by then is searched."""

    def __init__(
        self, parts: Sequence[Part], exposure: Exposure | None, checkpoint: Moment | None
    ) -> None:
        self._parts, self._exposure, self._checkpoint = parts, exposure, checkpoint
        self._until = checkpoint or (exposure.last if exposure else None)

    def trace(self, query: Query, spans: int, documents: int) -> Trace:
        limits = self._seen if self._checkpoint else lambda part: part.segment.starts[1:].copy()
        found = self._spans(best_spans(query, self._parts, limits, spans), documents, False)
        return self._result(query, [span for span in found if span.count])

    def count(self, query: Query, documents: int) -> Trace:
        return self._result(query, self._spans([query.wanted(0, len(query.ids))], documents, True))

    def _result(self, query: Query, spans: list[Span]) -> Trace:
        checkpoint = "{}:{}".format(*self._checkpoint) if self._checkpoint else None
        return Trace(query.text, spans, self._until is not None, checkpoint)

    def _seen(self, part: Part) -> Offsets:
        if self._exposure and self._until:
            return self._exposure.seen_limits(part, self._until)
        return part.segment.starts[:-1]

    def _spans(self, wanted: Sequence[Wanted], documents: int, every: bool) -> list[Span]:
        finder = Finder(self._parts, self._seen, self._checkpoint is not None, every)
        pairs = list(zip(wanted, finder.tally(wanted, documents), strict=True))
        hits = iter(self._hits([(span, place) for span, tally in pairs for place in tally.best]))
        return [
            Span(
                *(span.text, span.start, span.end, len(span.ids), tally.total, tally.exact),
                [next(hits) for _ in tally.best],
            )
            for span, tally in pairs
        ]

    def _hits(self, places: Sequence[tuple[Wanted, Place]]) -> list[Hit]:
        labels = [place.part.labels(place.document) for _, place in places]
        cuts = [_cut(*pair, own["language"]) for pair, own in zip(places, labels, strict=True)]
        shown = passages(cuts, _CONTEXT_BYTES)
        hits = []
        for (_, place), own, cut, passage in zip(places, labels, cuts, shown, strict=True):
            part, steps = place.part, []
            if self._exposure and self._until and own["split"] == TRAIN:
                document = Document(part.shard, part.training_number(place.document), cut.text)
                steps = self._exposure.steps(document, self._until, (cut.start, cut.end))
            origin = part.source, own["file"], own["row"]
            record, bounds = "{}/{}:{}".format(*origin), cut.in_characters()
            hits.append(Hit(record, *origin, own["split"], *bounds, *passage, place.exact, steps))
        return hits


def _cut(span: Wanted, place: Place, language: str | None) -> Cut:
    """An exact match takes in the signs at the ends of its span."""
    start = place.start - span.lead * place.exact
    end = start + len(span.text.encode()) if place.exact else place.end
    return Cut(place.part.segment.document(place.document), language, start, end)

"""The comparison as one page of plots, with no script and nothing to fetch."""

from smokyquartz.charts.canvas import colours_of
from smokyquartz.inspection.comparison import Profiles, examples, facts, shares
from smokyquartz.inspection.scores import scorer_lines
from smokyquartz.pages.render import render
from smokyquartz.store.files import Json


def page(profiles: Profiles, scorer: Json | None) -> str:
    return render(
        __package__,
        "comparison.html",
        colours=colours_of(profiles),
        sizes=facts(profiles),
        sections=shares(profiles),
        scorer=list(scorer_lines(scorer)),
        examples={name: examples(profile, None) for name, profile in profiles.items()},
    )

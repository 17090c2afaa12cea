"""The comparison as one page of plots, with no script and nothing to fetch."""

from smokyquartz.charts.canvas import colours_of
from smokyquartz.inspection.comparison import Profiles, examples, facts, shares
from smokyquartz.pages.render import render


def page(profiles: Profiles) -> str:
    return render(
        __package__,
        "comparison.html",
        colours=colours_of(profiles),
        sizes=facts(profiles),
        sections=shares(profiles),
        examples={name: examples(profile, None) for name, profile in profiles.items()},
    )

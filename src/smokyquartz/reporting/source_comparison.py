"""The page of `quartz inspect --html`, which compares the profiles of several sources."""

from dataclasses import replace
from itertools import repeat

from smokyquartz.core.store.facts import Json
from smokyquartz.data.cleaning.redaction import BLOCKED_URL, USER_RULES, mask_name, public_rule
from smokyquartz.data.inspection.comparison import (
    Profiles,
    labelled_excerpts,
    share_sections,
    summary_rows,
)
from smokyquartz.data.inspection.profile import RuleImpact, SourceProfile, describe_scorer
from smokyquartz.reporting.account import reading_notes
from smokyquartz.reporting.charts.canvas import assign_colours
from smokyquartz.reporting.render import render_template
from smokyquartz.reporting.tables import Cell, Heading, ShareBar, Table


def render_comparison(profiles: Profiles, scorer: Json | None) -> str:
    """Render the profiles side by side, as one HTML page with no script and nothing to fetch."""
    profiles = {name: _without_user_reasons(profile) for name, profile in profiles.items()}
    # The scorer's n-grams, which are on its indented lines, may come from private text.
    is_private = any({BLOCKED_URL, USER_RULES} & p.rules.keys() for p in profiles.values())
    scorer_lines = [line for line in describe_scorer(scorer) if not (is_private and line[0] == " ")]
    notes = [note for name, p in profiles.items() for note in reading_notes(name, p.reading)]
    colours = assign_colours(profiles)
    columns: list[Cell] = [
        "",
        *(Heading(mask_name(name), colour) for name, colour in colours.items()),
    ]
    sections = []
    for section in share_sections(profiles):
        largest = max(map(max, section.rows.values()))
        rows: list[list[Cell]] = [
            [label, *map(ShareBar, shares, repeat(largest), colours.values())]
            for label, shares in section.rows.items()
        ]
        sections.append((section, Table(columns, [], rows)))
    sizes = [[label, *cells] for label, cells in summary_rows(profiles).items()]
    return render_template(
        __package__,
        "comparison.html",
        colours=colours,
        sizes=Table(columns, [], sizes),
        sections=sections,
        scorer=[*map(mask_name, scorer_lines)],
        reading_notes=[mask_name(note.for_sharing()) for note in notes],
        mask_name=mask_name,
        excerpts={name: labelled_excerpts(profile, None) for name, profile in profiles.items()},
    )


def _without_user_reasons(profile: SourceProfile) -> SourceProfile:
    """Count all the reasons of the user's rules as one, since a reason may quote its document."""
    rules: dict[str, RuleImpact] = {}
    for reason, impact in profile.rules.items():
        if other := rules.get(rule := public_rule(reason)):
            documents, text = other.documents + impact.documents, other.text + impact.text
            rules[rule] = replace(other, documents=documents, text=text)
        else:
            rules[rule] = impact
    return replace(profile, rules=rules)

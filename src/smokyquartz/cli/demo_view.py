"""What the demo built, what its model says, and what to try next."""

from rich.console import Group, RenderableType
from rich.text import Text

from smokyquartz.api.demo import Demo
from smokyquartz.cli.summary import summary
from smokyquartz.cli.tables import unbroken
from smokyquartz.cli.trace_view import trace_view
from smokyquartz.progress import printable


def demo_view(result: Demo) -> RenderableType:
    run = result.build.run
    samples = (
        Text.assemble("  ", (s.prompt, "bold"), printable(s.text).replace("\n", "\\n"))
        for s in result.samples
    )
    replies = [
        Text.assemble("  ", (r.messages[0]["content"], "bold"), " ", printable(r.text))
        for r in result.replies
    ]
    return Group(
        summary(result.build),
        f"\nThe tokenizer splits a text:\n  {'│'.join(result.split.tokens)}",
        "\nThe model goes on from three prompts:",
        *samples,
        "\nThe first of those, traced to its raw rows and steps:",
        trace_view(result.trace),
        *["\nTuned for chat, it repeats answers that it was taught:"] * bool(replies),
        *replies,
        "\nA model this small shows the pipeline and no more. Web and chat text is model-written.",
        "Next, explore the trail, compare raw and clean text, or edit the recipe and rebuild:",
        unbroken(f"  quartz serve {run}"),
        unbroken(f"  quartz inspect {result.recipe.with_name('zh_web.jsonl')} {run / 'corpus'}"),
        unbroken(f"  quartz build {result.recipe} --out {run}"),
    )

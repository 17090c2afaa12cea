"""The list of commands. Their files import nothing heavy until they are called."""

import gc as garbage
import os
import re
import sys
from typing import Annotated

import typer

from smokyquartz.cli.ablate import ablate
from smokyquartz.cli.batch import batch
from smokyquartz.cli.build import build
from smokyquartz.cli.chat import chat
from smokyquartz.cli.clean import clean
from smokyquartz.cli.demo import demo
from smokyquartz.cli.eval import evaluate
from smokyquartz.cli.export import export
from smokyquartz.cli.gc import gc
from smokyquartz.cli.generate import generate
from smokyquartz.cli.init import init
from smokyquartz.cli.inspect import inspect
from smokyquartz.cli.leakage import leakage
from smokyquartz.cli.plan import plan
from smokyquartz.cli.report import report
from smokyquartz.cli.serve import serve
from smokyquartz.cli.tokenizer import tokenizer
from smokyquartz.cli.trace import trace
from smokyquartz.cli.verify import verify
from smokyquartz.cli.why import why
from smokyquartz.errors import QuartzError

app = typer.Typer(
    help="From raw Chinese, English and code to a language model, with the whole trail.",
    epilog="Example: quartz demo",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help starts in half the time
)
for command in (
    *(demo, init, inspect, clean, plan, build, generate, chat, evaluate, leakage),
    *(trace, why, batch, verify, ablate, report, serve, export, gc),
):
    # Left to itself, Typer cuts a sentence that is longer than the line.
    sentence = re.split(r"(?<=\.)\s", command.__doc__ or "")[0]
    app.command("eval" if command is evaluate else None, short_help=sentence)(command)
app.add_typer(tokenizer, name="tokenizer", short_help=tokenizer.info.help)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        from smokyquartz.store.record import FORMAT

        print(f"Smoky Quartz {version('smokyquartz')}, which writes runs of format {FORMAT}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the release and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # Threads that spin while they wait halve training's speed as soon as another program runs.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Imports make many objects and little garbage, and searching them slows a short command.
    garbage.set_threshold(100_000)
    try:
        app(prog_name="quartz")
    except (QuartzError, OSError) as error:
        _fail(str(error))
    except MemoryError:
        _fail("Out of memory. Finished work is kept: run it again with fewer --workers.")
    finally:
        garbage.freeze()  # nor is there any need to search them at exit


def _fail(message: str) -> None:
    from smokyquartz.progress import printable

    sys.exit(f"Error: {printable(message)}")

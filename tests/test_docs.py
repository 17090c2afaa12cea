"""The docs against the code: recipe keys, commands, Python names, examples and links."""

import ast
import inspect
import re
import tomllib
from pathlib import Path

import pytest
from typer.main import get_command

import smokyquartz
from smokyquartz.cli.app import app
from smokyquartz.core.recipe import Recipe, parse_recipe
from smokyquartz.data.cleaning.patterns import builtin_table

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES += [ROOT / "README.zh.md", ROOT / "CHANGELOG.md"]
FENCE = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def text_of(page):
    return page.read_text("utf-8")


def prose(page):
    return FENCE.sub("", text_of(page))


def examples(page, *languages):
    return [code for language, code in FENCE.findall(text_of(page)) if language in languages]


def quoted(page):
    return [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", prose(page))]


# The recipe reference


def documented_keys():
    """Each key's full path, with its type and default. A heading names the table."""
    keys = {}
    for section in prose(ROOT / "docs/recipe.md").split("\n## ")[1:]:
        heading = re.match(r"`\[+([\w.]+)", section)
        for key, kind, default in re.findall(r"(?m)^\| `(\w+)` \| (.+?) \| (.+?) \|", section):
            path = f"{heading[1]}.{key}" if heading else key
            assert path not in keys
            keys[path] = kind, default
    return keys


def schema_keys(schema, tables, prefix=""):
    """Each key's full path, its JSON schema, and whether it is required."""
    for name, field in schema["properties"].items():
        if nested := re.search(r"#/\$defs/(\w+)", str(field)):
            named = "NAME." if "additionalProperties" in field else ""
            yield from schema_keys(tables[nested[1]], tables, f"{prefix}{name}.{named}")
        else:
            yield prefix + name, field, name in schema.get("required", ())


@pytest.fixture(scope="module")
def keys():
    schema = Recipe.model_json_schema()
    return {path: rest for path, *rest in schema_keys(schema, schema["$defs"])}


def in_words(field, plural=""):
    if "anyOf" in field:
        choices = [choice for choice in field["anyOf"] if choice.get("type") != "null"]
        return " or ".join(in_words(choice, plural) for choice in choices)
    if "enum" in field:
        *others, last = (f"`{choice}`" for choice in field["enum"])
        return f"{', '.join(others)} or {last}"
    if field["type"] == "array":
        return f"list of {in_words(field['items'], 's')}"
    if field["type"] == "object":
        return f"table of {in_words(field['additionalProperties'], 's')}"
    # pydantic keeps its own name for a bound that is set after a validator.
    least, above = field.get("ge", field.get("minimum")), field.get("exclusiveMinimum")
    if field["type"] == "integer" and above is not None:
        least, above = least or above + 1, None
    bounds = {"≥": least, ">": above, "≤": field.get("maximum")}
    limits = ", ".join(
        f"{sign} {bound:,.12g}" for sign, bound in bounds.items() if bound is not None
    )
    return f"{field['type']}{plural} {limits}".strip()


def test_the_reference_has_every_key_and_no_other(keys):
    assert documented_keys().keys() == keys.keys()


def test_the_reference_gives_each_type(keys):
    documented = {path: kind for path, (kind, _) in documented_keys().items()}
    assert documented == {path: in_words(field) for path, (field, _) in keys.items()}


def test_the_reference_gives_each_default(keys):
    """A fixed default is written as TOML in backticks. An empty or derived one is told in words."""

    def value(cell):
        literal = re.fullmatch(r"`([^`]+)`", cell)
        return tomllib.loads(f"a = {literal[1]}")["a"] if literal else cell == "required" or None

    def default(field, required):
        return required or (None if field["default"] in ([], {}) else field["default"])

    documented = {path: value(cell) for path, (_, cell) in documented_keys().items()}
    assert documented == {path: default(*key) for path, key in keys.items()}


@each_page
def test_quoted_keys_exist(page, keys):
    tables = "|".join({path.partition(".")[0] for path in keys if "." in path})
    named = [re.match(rf"(?:{tables})\.(?:NAME\.)?[a-z_]+(?= =|$)", code) for code in quoted(page)]
    files = re.compile(r".*\.(json|py|md)")
    assert {key[0] for key in named if key and not files.fullmatch(key[0])} <= keys.keys()


@each_page
def test_toml_examples_are_recipes_or_parts_of_one(page):
    for example in examples(page, "toml"):
        if example.startswith("# variants.toml"):
            continue
        tables = tomllib.loads(example)
        sources = tables.setdefault("sources", {})
        groups = {source.get("group") for source in sources.values()}
        for phase in tables.get("phases", []):
            for name in (phase.get("mix", {}) | phase.get("within", {})).keys() - groups:
                sources.setdefault(name, {"path": "raw"})
            for name in phase.get("within", {}):
                sources[f"beside_{name}"] = {
                    "path": "raw",
                    "group": sources[name].get("group", name),
                }
        parse_recipe(tables | {"sources": sources or {"any": {"path": "raw"}}}, ROOT)


@pytest.mark.parametrize("heading", ["Edits", "Rules"])
def test_every_edit_and_rule_is_listed_and_no_other(heading):
    section = prose(ROOT / "docs/rules.md").split(f"\n## {heading}")[1].split("\n## ")[0]
    cells = " ".join(re.findall(r"(?m)^\| (`.+?) \|", section))
    listed = set(re.findall(r"`(\w+)`", cells))
    for name, first, last in re.findall(r"`(\w+)_(\d+)gram` to `\w+_(\d+)gram`", cells):
        listed |= {f"{name}_{n}gram" for n in range(int(first), int(last))}
    assert listed == set(builtin_table("rules")[heading.lower()])


# Commands


def commands_under(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands_under(command, f"{prefix}{name} ")
        else:
            options = {o for p in command.params for o in (*p.opts, *p.secondary_opts)}
            yield prefix + name, options | {"--help"}


COMMANDS = dict(commands_under(get_command(app)))
OPTION = re.compile(r"(?<!\S)--?[a-z][a-z-]*")
OF_OTHER_PROGRAMS = {"--data-path", "--num-cpus", "--race", "--tune"}


def command_lines(page):
    lines = "\n".join(examples(page, "sh", "console", "")).replace("\\\n", "").splitlines()
    for line in [*lines, *quoted(page)]:
        if called := re.search(r"(?:^|\$ |bin/|  |-m smoky)quartz ([a-z][^#]*)", line):
            yield called[1]


def command_of(line):
    return next((name for name in COMMANDS if f"{line} ".startswith(f"{name} ")), None)


@each_page
def test_commands_exist_with_the_options_shown(page):
    for line in command_lines(page):
        assert command_of(line), line
        assert set(OPTION.findall(line)) <= COMMANDS[command_of(line)], line


@each_page
def test_options_that_stand_alone_exist(page):
    shown = {option for code in quoted(page) if code[:2] == "--" for option in OPTION.findall(code)}
    assert shown - OF_OTHER_PROGRAMS <= set().union(*COMMANDS.values())


def test_every_command_is_shown():
    assert {command_of(line) for page in PAGES for line in command_lines(page)} >= COMMANDS.keys()


# Python


def python_names(page):
    code = "\n".join([*examples(page, "python"), *quoted(page)])
    imported = ",".join(re.findall(r"from smokyquartz import (.+)", code))
    return {*re.findall(r"\b(?:smoky)?quartz\.(\w+)", code), *re.findall(r"\w+", imported)}


@each_page
def test_python_names_exist(page):
    assert python_names(page) <= set(smokyquartz.__all__)


@each_page
def test_python_examples_fit_the_signatures(page):
    nodes = [node for code in examples(page, "python") for node in ast.walk(ast.parse(code))]
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if name := re.fullmatch(r"(?:smoky)?quartz\.(\w+)", ast.unparse(call.func)):
            keywords = {keyword.arg: keyword.value for keyword in call.keywords}
            inspect.signature(getattr(smokyquartz, name[1])).bind(*call.args, **keywords)


def test_every_public_name_is_in_the_guide_to_python():
    page = ROOT / "docs/getting-started.md"
    assert {re.match(r"\w*", code)[0] for code in quoted(page)} >= set(smokyquartz.__all__)


# The pages themselves


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)", re.sub(r"`[^`]*`", "", prose(page))):
        file, _, anchor = target.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file), f"{file.name}#{anchor}"


@each_page
def test_files_of_the_repository_exist(page):
    named = re.findall(
        r"(?<![\w/])(?:benchmarks|recipes|scripts|tests)/[\w/-]+\.\w+", text_of(page)
    )
    assert [file for file in named if not (ROOT / file).exists()] == []


def test_pages_that_the_code_names_exist():
    globs = ["src/**/*.py", "benchmarks/*.py", "scripts/*.py", "recipes/*", "Makefile"]
    code = "\n".join(text_of(file) for glob in globs for file in ROOT.glob(glob))
    named = set(re.findall(r"\bdocs/[\w-]+\.md", code))
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_readme_lists_every_page():
    assert {file for file, _ in links(PAGES[0])} >= {p.resolve() for p in ROOT.glob("docs/*.md")}


def test_the_architecture_lists_the_layers_in_the_order_that_is_enforced():
    tools = tomllib.loads(text_of(ROOT / "pyproject.toml"))["tool"]
    layers = tools["importlinter"]["contracts"][0]["layers"]
    cells = re.findall(r"(?m)^\| (`.+?) \|", prose(ROOT / "docs/architecture.md"))
    documented = re.findall(r"`(\w+)", " ".join(cells))
    assert documented == re.findall(r"\w+", " ".join(layers))

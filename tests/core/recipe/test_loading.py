import pytest

from smokyquartz import QuartzError, load_recipe, parse_recipe

SOURCES = '[sources.web]\npath = "a"\ngroup = "zh"\n[sources.news]\npath = "b"\ngroup = "zh"\n'


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "recipe.toml").write_bytes(text.encode(encoding))
    return load_recipe(tmp_path / "recipe.toml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "sources: this key is required"),
        ("sead = 1\n" + SOURCES, "unknown key 'sead'. Did you mean 'seed'?"),
        (SOURCES + 'licence = "x"', "sources.news: unknown key 'licence'. Did you mean 'license'?"),
        (SOURCES + 'kind = "blog"', "sources.news.kind: should be 'web', 'news'"),
        ("[sources.a]\npath = 3", "sources.a.path: should be a valid string"),
        ('[sources."a/b"]\npath = "a"', "no slash"),
        (SOURCES + "[model]\nlayers = true", "model.layers: should be a valid integer (not True)"),
        (SOURCES + "[model]\nhidden = 100\nheads = 3", "model: 'hidden' must be a multiple"),
        (SOURCES + "[model]\nheads = 4\nkv_heads = 3", "multiple of 'kv_heads'"),
        (SOURCES + '[tokenizer]\npath = "x"\ncode = 5', "tokenizer: 'path' names a finished"),
        (SOURCES + "[phases]\nsteps = 1", "[[double brackets]]"),
        ('[sources]\npath = "a"', "sources.path: should be a table, with the source's name"),
        ('model = "a/b"\n' + SOURCES, "under [model], as start"),
        (SOURCES + "seed = 2", "move it above the first [table]"),
        (SOURCES + "[[phases]]\ncutoff_len = 8", "Did you mean 'context'?"),
        (SOURCES + "[[phases]]\nlora = true", "Did you mean 'trainable'?"),
        (SOURCES + "[[phases]]\nsteps = 0", "phases[0].steps: should be greater than 0"),
        (SOURCES + "[[phases]]\nsteps = 1\ntokens = 1", "phases[0]: give 'steps' or 'tokens'"),
        (
            SOURCES + "[[phases]]\nlearning_rate = nan",
            "phases[0].learning_rate: should be a finite",
        ),
        (SOURCES + "[[phases]]\n[[phases]]", "phases[1].name: another phase is named 'base'"),
        (SOURCES + '[[phases]]\nname = ".."', "phases[0].name"),
        (SOURCES + "[[phases]]\nbatch_tokens = 1000", "such as 1024 for 512"),
        (
            SOURCES + "[[phases]]\nmix = {zhh = 1}",
            "phases[0].mix: no group or source is 'zhh'. Did",
        ),
        (SOURCES + "[[phases]]\nmix = {zh = 0}", "'mix' needs a weight above 0"),
        (SOURCES + "[[phases]]\nmix = {zh = 1, web = 1}", "write within = { web = 0.6 }"),
        (SOURCES + "[[phases]]\nwithin = {web = 0.7, news = 0.7}", "'zh' add up to 1.4"),
        (SOURCES + "[[phases]]\nepochs = 1e308", "phases[0].epochs: this number is too large"),
        (SOURCES + "[model\n", "not valid TOML"),
        pytest.param("seed = " + "9" * 5000, "not valid TOML", id="digits"),
        pytest.param("a = " + "[" * 10**5, "too deeply", id="nesting"),
    ],
)
def test_an_error_names_the_key(tmp_path, text, message):
    with pytest.raises(QuartzError) as error:
        load(tmp_path, text)
    assert message in str(error.value)


def test_a_recipe_saved_by_notepad_is_the_same_recipe(tmp_path):
    assert load(tmp_path, SOURCES.replace("\n", "\r\n"), "utf-8-sig") == load(tmp_path, SOURCES)
    with pytest.raises(QuartzError, match="not UTF-8"):
        load(tmp_path, SOURCES + "# 中文", "gb18030")


def test_whole_numbers_may_be_written_as_powers_of_ten(tmp_path):
    assert load(tmp_path, SOURCES + "[[phases]]\ntokens = 1.1e12").phases[0].tokens == 11 * 10**11


def test_an_endless_file_is_not_read_to_its_end():
    with pytest.raises(QuartzError, match="over 16 MB"):
        load_recipe("/dev/zero")


def test_tables_from_python_may_hold_paths_and_tuples(tmp_path):
    tables = {"sources": {"a": {"path": tmp_path}}, "phases": ({"betas": (0.9, 0.95)},)}
    recipe = parse_recipe(tables, tmp_path)
    assert (recipe.sources["a"].path, recipe.phases[0].betas) == (str(tmp_path), [0.9, 0.95])

"""Settings for the index that `trace` searches."""

from smokyquartz.recipe.table import Table


class IndexSettings(Table):
    enabled: bool | None = None  # unset, it follows the size of the corpus

# The public interface. `__init__.py` reads this list, and imports each name on first use.

from .api.batches import Batches as Batches
from .api.build import build as build
from .api.chat import Chat as Chat
from .api.chat import chat as chat
from .api.clean import clean as clean
from .api.demo import demo as demo
from .api.export import export as export
from .api.generate import generate as generate
from .api.init import init as init
from .api.inspect import inspect as inspect
from .api.iter_clean import iter_clean as iter_clean
from .api.plan import plan as plan
from .api.tokenizer import compare_tokenizers as compare_tokenizers
from .api.tokenizer import split_text as split_text
from .api.tokenizer import train_tokenizer as train_tokenizer
from .cleaning.edits import undo_edits as undo_edits
from .cleaning.functions import Document as Document
from .cleaning.functions import Remove as Remove
from .cleaning.masking import mask_text as mask_text
from .errors import QuartzError as QuartzError
from .recipe import Recipe as Recipe
from .recipe import load_recipe as load_recipe
from .recipe import parse_recipe as parse_recipe

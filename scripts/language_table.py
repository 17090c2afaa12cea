"""Write `data/cleaning/languages.npz` from the n-gram frequencies of ELD.

ELD, the Efficient Language Detector, is by Nito T.M.
(https://github.com/nitotm/efficient-language-detector-py, Apache-2.0): `pip install eld==1.0.6`.
A new table needs a new version of the clean stage.
"""

import numpy as np
from eld.resources.ngrams.ngramsL60 import ngrams_data

from smokyquartz.data.cleaning.language_model import TABLE_FILE

UNSEEN = 0.2  # the frequency of an n-gram that a language does not list; a listed one has 1 or more
STEPS_PER_NAT = 8


def main() -> None:
    rows = {int.from_bytes(ngram, "big"): row for ngram, row in ngrams_data["ngrams"].items()}
    ngrams = sorted(rows)
    languages, frequencies = np.array([pair for n in ngrams for pair in rows[n].items()]).T
    np.savez_compressed(
        TABLE_FILE,
        codes=np.array(list(ngrams_data["languages"].values())),
        steps=np.diff(ngrams, prepend=0),  # differences compress better
        sizes=np.array([len(rows[ngram]) for ngram in ngrams], np.uint8),
        languages=languages.astype(np.uint8),
        weights=np.rint(STEPS_PER_NAT * np.log(frequencies.clip(1) / UNSEEN)).astype(np.uint8),
    )


if __name__ == "__main__":
    main()

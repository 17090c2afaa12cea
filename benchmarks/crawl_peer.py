"""Run datatrove from WARC files to Megatron tokens. `crawl.py` starts this in its environment.

The steps are FineWeb's: trafilatura, its four filters, MinHash, masking and tokenizing. Language
identification is left out, since each file holds one language, and so are the URL block lists.
"""

import json
import sys
import tempfile
from collections import deque
from pathlib import Path

import trafilatura
from cleaning_peer import MANDARIN, apply_filters, fineweb_filters
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.formatters import PIIFormatter
from datatrove.pipeline.readers import JsonlReader, WarcReader
from datatrove.pipeline.tokens import MegatronDocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter
from measure import cpu_seconds

BANDS = 14


def run_steps(*steps):
    documents = None
    for step in steps:
        documents = step.run(documents)
    deque(documents or (), maxlen=0)


def curate(warc, tokenizer, out):
    """Return the CPU seconds of one file, without imports and loading."""
    language = warc.name.partition(".")[0]
    filters = fineweb_filters(language)
    sign = minhash.MinhashDedupSignature(
        f"{out}/signatures", language=MANDARIN if language == "zh" else "en"
    )
    trafilatura.extract("<p>Loading is not counted.</p>")
    apply_filters("Loading is not counted. 加载的时间不计在内。", filters)
    sign.get_shingles("Loading is not counted. 加载的时间不计在内。")

    def run():
        pages = WarcReader(str(warc.parent), glob_pattern=warc.name)
        run_steps(pages, Trafilatura(timeout=60), *filters, JsonlWriter(f"{out}/filtered"))
        filtered = JsonlReader(f"{out}/filtered")
        run_steps(filtered, sign)
        for band in range(BANDS):
            minhash.MinhashDedupBuckets(f"{out}/signatures", f"{out}/pairs").run(None, band, BANDS)
        minhash.MinhashDedupCluster(f"{out}/pairs", f"{out}/removed").run(None)
        encode = MegatronDocumentTokenizer(f"{out}/tokens", tokenizer_name_or_path=tokenizer)
        run_steps(filtered, minhash.MinhashDedupFilter(f"{out}/removed"), PIIFormatter(), encode)

    return cpu_seconds(run, repeats=1)


if __name__ == "__main__":
    folder, tokenizer = Path(sys.argv[1]), sys.argv[2]
    with tempfile.TemporaryDirectory() as scratch:
        warcs = sorted(folder.glob("*.warc.gz"))
        seconds = sum(curate(warc, tokenizer, f"{scratch}/{warc.name}") for warc in warcs)
        size = sum(file.stat().st_size for file in Path(scratch).rglob("*.bin"))
    print(json.dumps({"seconds": seconds, "token_bytes": size}))

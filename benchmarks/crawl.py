"""Time raw WARC files to Megatron tokens, beside datatrove with trafilatura doing the same job.

python benchmarks/crawl.py DATA PEERS_PYTHON

Both extract, filter, remove near copies, mask and encode with GPT-2's tokenizer, in one worker.
The pages of DATA are written as Common Crawl writes them, with a gzip member for each record. None
is repeated, since deduplication would spare the later steps their work.
"""

import gzip
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from huggingface_hub import hf_hub_download
from measure import cpu_seconds, print_table, read_records, run_peer

import smokyquartz

TOKEN_BYTES = 2  # GPT-2's ids fit 16 bits


def warc_record(url: str, html: str) -> bytes:
    response = b"HTTP/1.1 200 OK\r\nContent-Type: text/html; charset=utf-8\r\n\r\n" + html.encode()
    headers = {
        "WARC-Type": "response",
        "WARC-Date": "2026-01-01T00:00:00Z",
        "WARC-Record-ID": f"<urn:uuid:{uuid.uuid5(uuid.NAMESPACE_URL, url)}>",
        "WARC-Target-URI": url,
        "WARC-Identified-Payload-Type": "text/html",
        "Content-Type": "application/http; msgtype=response",
        "Content-Length": len(response),
    }
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"WARC/1.0\r\n{head}\r\n".encode() + response + b"\r\n\r\n"


def write_crawl(data: Path, folder: Path) -> tuple[int, int]:
    """Write a WARC file for each language. Returns the number of pages and their bytes."""
    folder.mkdir()
    pages = [page for file in sorted((data / "pages").iterdir()) for page in read_records(file)]
    size = 0
    for number, page in enumerate(pages):
        record = warc_record(page.get("url") or f"https://example.com/{number}", page["html"])
        with (folder / f"{'zh' if page['language'] == 'zh' else 'en'}.warc.gz").open("ab") as file:
            file.write(gzip.compress(record, 6))
        size += len(record)
    return len(pages), size


def main(data: Path, peers: Path, scratch: Path) -> None:
    crawl, run, tokens = scratch / "crawl", scratch / "run", scratch / "tokens"
    pages, size = write_crawl(data, crawl)
    compressed = sum(file.stat().st_size for file in crawl.iterdir())
    print(f"{pages:,} pages: {size / 1e6:.0f} MB of WARC, {compressed / 1e6:.0f} MB compressed\n")
    hf_hub_download("openai-community/gpt2", "tokenizer_config.json")
    tokenizer = hf_hub_download("openai-community/gpt2", "tokenizer.json")

    def clear() -> None:
        for folder in (run, tokens):
            shutil.rmtree(folder, ignore_errors=True)

    def functions() -> None:
        clear()
        smokyquartz.clean(crawl, run, workers=1, progress=False)
        smokyquartz.export(run, tokens, tokenizer=tokenizer, workers=1, progress=False)

    def commands() -> None:
        clear()
        for arguments in (
            ["clean", crawl, "--out", run],
            ["export", run, "--tokenizer", tokenizer, "--out", tokens],
        ):
            command = [sys.executable, "-m", "smokyquartz", *arguments, "--workers", "1"]
            subprocess.run(command, check=True, capture_output=True)

    peer = {}
    script = Path(__file__).with_name("crawl_peer.py")
    peer_whole = cpu_seconds(lambda: peer.update(run_peer(peers, script, crawl, tokenizer)), 1)
    warm, whole = cpu_seconds(functions), cpu_seconds(commands)
    token_bytes = sum(file.stat().st_size for file in tokens.rglob("*.bin"))
    print_table(
        ["", "tokens", "CPU-s with start-up", "without", "CPU-hours per TB of uncompressed WARC"],
        [
            [name, f"{out // TOKEN_BYTES:,}", f"{total:.1f}", f"{net:.1f}", f"{hours:.0f}"]
            for name, out, total, net in [
                ("datatrove", peer["token_bytes"], peer_whole, peer["seconds"]),
                ("Smoky Quartz", token_bytes, whole, warm),
            ]
            for hours in [net / 3600 * 1e12 / size]
        ],
    )
    print(
        f"Speed-up: {peer_whole / whole:.1f}x with start-up, {peer['seconds'] / warm:.1f}x without"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(folder))

"""List and read remote files through fsspec.

A URL may hold a password or a signature, so messages show only its redacted form.
"""

import hashlib
import io
import re
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import IO, Any, NamedTuple, TypeVar
from urllib.parse import quote

from smokyquartz.core import progress
from smokyquartz.core.errors import MissingInputError, QuartzError
from smokyquartz.core.retries import is_transient, requested_wait, retry
from smokyquartz.core.store.files import digest_json

# The keys under which file systems report a file's version or time, most reliable first.
_VERSION_KEYS = ("etag", "md5hash", "content-md5", "digest", "blob_id", "sha", "checksum")
_TIME_KEYS = ("last-modified", "lastmodified", "last_modified", "mtime", "modify", "created")
# A file at a commit of a Hub repository: the repository as web addresses have it, and the rest.
_HUB_FILE = re.compile(r"hf://(?:models/)?([^@]+)@([0-9a-f]{40})/(.+)")
# Errors by name, since aiohttp and the Hub's client, which varies by release, share no base class.
_BROKEN_CONNECTION = re.compile("Payload|Disconnected|Reset|ClientOS|RemoteProtocol|^Read")
_SKIP_BYTES, _MAX_PREFETCH_BYTES = 2**20, 2**28

Result = TypeVar("Result")


class RemoteEntry(NamedTuple):
    """A file that a URL matches."""

    url: str
    size: int
    pinned_url: str  # on the Hub, the URL at the commit that was listed
    version: str | None  # set if `pinned_url` cannot change, and then as `remote_version` gives it


def is_url(path: str) -> bool:
    return bool(re.match(r"[a-zA-Z][\w+.-]+(://|::)", path))


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def redact_url(url: str) -> str:
    """Remove the user, the password and the query from a URL, so that it can be shown."""
    url = re.sub(r"(?<=://)([^/:]*:(?!\d+/).*@|[^/]*@)", "", url)  # a password may hold a slash
    return url.partition("?")[0] if "http" in url.partition("://")[0] else url


def list_url(url: str) -> tuple[str, list[RemoteEntry]]:
    """Return the folder URL that names are relative to, and each matching file."""
    return request(url, partial(_list_url, url))


def _list_url(url: str) -> tuple[str, list[RemoteEntry]]:
    literal_prefix = re.split(r"\*" if is_http(url) else r"[*?\[]", redact_url(url))[0]
    folder = literal_prefix.rpartition("/")[0]
    system, path = file_system(url)
    pinned = _pin_to_commit(system, path) if url.startswith("hf://") else None
    path = pinned or path
    if literal_prefix != redact_url(url):
        infos = system.glob(path, detail=True)
    elif url.endswith("/") if is_http(url) else system.isdir(path):
        infos, folder = system.find(path, detail=True), literal_prefix.rstrip("/")
    else:
        infos = {path: system.info(path)}
    # Only the user's URL has the credentials, so each listed path gets its prefix from there.
    depth = redact_url(url).rstrip("/").count("/") - folder.count("/")
    url_prefix = url.rstrip("/").rsplit("/", depth)[0]
    path_prefix = pinned.rsplit("/", depth)[0] if pinned else file_system(url_prefix)[1]
    entries = []
    for name, listed in infos.items():
        info = system.info(name) if is_http(url) and name != path else listed  # links have no size
        entry_url = url if name == path else url_prefix + name[len(path_prefix) :]
        fixed = (f"hf://{name}", _version(info)) if pinned else (entry_url, None)
        if info["type"] == "file":
            entries.append(RemoteEntry(entry_url, info["size"] or 0, *fixed))
    return folder, entries


def _pin_to_commit(system: Any, path: str) -> str | None:
    """Replace a Hub path's branch by its commit, so that no file has to be asked about again."""
    from huggingface_hub import HfApi

    found = system.resolve_path(path)
    if not hasattr(found, "repo_id"):  # a bucket has no commits
        return None
    commit = (
        HfApi().repo_info(found.repo_id, repo_type=found.repo_type, revision=found.revision).sha
    )
    root = found.repo_id if found.repo_type == "model" else f"{found.repo_type}s/{found.repo_id}"
    return f"{root}@{commit}/{found.path_in_repo}".rstrip("/")


def remote_version(url: str) -> str:
    """Return a digest of the file's ETag or time, or of its content if the server has neither."""

    def fetch_info() -> Any:
        system, path = file_system(url)
        system.invalidate_cache(path)
        return system.info(path)

    if version := _version(request(url, fetch_info)):
        return version
    with io.BufferedReader(RemoteFile(url), 2**23) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _version(info: Mapping[str, Any]) -> str | None:
    info = {key.lower(): value for key, value in info.items() if value}
    version = next((info[key] for key in (*_VERSION_KEYS, *_TIME_KEYS) if key in info), None)
    return version and digest_json([info.get("size"), str(version)])


def prefetch(file: IO[bytes], start: int, stop: int) -> None:
    """Download a range of a remote file in one request, for a reader that will jump about in it."""
    raw = getattr(file, "raw", None)
    if isinstance(raw, RemoteFile) and stop - start <= _MAX_PREFETCH_BYTES:
        raw.prefetch(start, stop)


class RemoteFile(io.RawIOBase):
    """A remote file that is read by range requests, so that no connection has to stay open.

    If the server does not serve ranges, the file is read as one unseekable stream.
    """

    def __init__(self, url: str) -> None:
        self._url, self._position = url, 0
        self._prefetched, self._prefetched_from = memoryview(b""), 0
        self._file: Any = None  # and again after a failure, so that the next read opens it anew
        self._seekable = True
        request(url, self._open)
        if is_http(url) and not request(url, self._serves_ranges):
            self._seekable = False
            self._disconnect()

    def _open(self) -> Any:
        if self._file is None and (hub_file := _HUB_FILE.fullmatch(self._url)):
            self._file = _HubFile(*hub_file.groups())
        elif self._file is None:
            system, path = file_system(self._url)
            options = {"cache_type": "none"} if self._seekable else {"block_size": 0, "timeout": 0}
            self._file = system.open(path, **options)
        return self._file

    def _disconnect(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None

    def _serves_ranges(self) -> bool:
        try:
            self._fetch(1, 1)
        except ValueError:
            return False
        return True

    def _fetch(self, start: int, count: int) -> bytes:
        """Read from `start`. A stream that broke is opened again, and read up to there."""
        try:
            file = self._open()
            if self._seekable:
                file.seek(start)
            while (behind := start - file.tell()) > 0:
                if not file.read(min(behind, _SKIP_BYTES)):
                    raise EOFError
            return bytes(file.read(count))
        except Exception:
            self._disconnect()
            raise

    def prefetch(self, start: int, stop: int) -> None:
        """Download a range and keep it in memory, in place of the last one."""
        data = request(self._url, partial(self._fetch, start, stop - start))
        self._prefetched, self._prefetched_from = memoryview(data), start

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._seekable

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            self._position = request(self._url, lambda: self._open().seek(offset, whence))
        else:
            self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data: bytes | memoryview
        if 0 <= (offset := self._position - self._prefetched_from) < len(self._prefetched):
            data = self._prefetched[offset : offset + len(buffer)]
        else:
            data = request(self._url, partial(self._fetch, self._position, len(buffer)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._disconnect()
        super().close()


class _HubFile(io.RawIOBase):
    """A file at a commit on the Hub, read by range requests.

    `HfFileSystem` would first list the file's folder, which counts against the API's rate limit.
    """

    def __init__(self, repository: str, commit: str, path: str) -> None:
        from huggingface_hub import constants

        self._url = f"{constants.ENDPOINT}/{repository}/resolve/{commit}/{quote(path)}"
        self._position = 0
        self._size: int | None = None

    def _fetch(self, start: int, count: int) -> bytes:
        from huggingface_hub import constants, get_session, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}"}
        response = get_session().get(
            self._url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        )
        if response.status_code == 416:  # an empty file has no range
            self._size = self._size or start
            return b""
        hf_raise_for_status(response)
        if response.status_code != 206:  # a mirror may ignore the range
            self._size = len(response.content)
            return bytes(response.content[start : start + count])
        self._size = int(response.headers["Content-Range"].rpartition("/")[2])
        return bytes(response.content)

    def read(self, size: int = -1) -> bytes:
        at_end = self._size is not None and self._position >= self._size
        data = b"" if at_end else self._fetch(self._position, size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END and self._size is None:
            self._fetch(0, 1)
        self._position = offset + (0, self._position, self._size or 0)[whence]
        return self._position


def with_retries(name: str, call: Callable[[], Result]) -> Result:
    """Call again after a rate limit, a server's error or a broken connection."""

    def sleep(seconds: float) -> None:
        if seconds >= 10:
            progress.log(f"Waiting {seconds:.0f} s to ask again for {name}.")
        time.sleep(seconds)

    return retry(call, _least_wait, sleep)


def request(url: str, call: Callable[[], Result], verb: str = "read") -> Result:
    """Call with retries. Any failure is reported as the URL's, and never as a damaged file's."""
    try:
        return with_retries(redact_url(url), call)
    except QuartzError:
        raise
    except ImportError as error:
        # s3fs alone could bring a release of fsspec that `datasets` refuses.
        fix = "it needs `pip install 'smokyquartz[s3]'`" if "s3fs" in str(error) else error
        raise MissingInputError(f"Cannot {verb} {redact_url(url)}: {fix}.") from None
    except Exception as error:
        # Its own message would quote the URL.
        cause = error.__cause__ or error
        status = next(filter(None, map(_status, _causes(error))), "")
        raise MissingInputError(
            f"Cannot {verb} {redact_url(url)}: {f'{type(cause).__name__} {status}'.strip()}. "
            "Check the URL, your access and the network, then run the command again."
        ) from None


def _least_wait(error: Exception) -> float | None:
    """A host that cannot be reached at all is more often a wrong URL, so that is not retried."""
    for cause in _causes(error):
        if status := _status(cause):
            headers = getattr(getattr(cause, "response", cause), "headers", None)
            return requested_wait(headers or {}) if is_transient(status) else None
        if _BROKEN_CONNECTION.search(type(cause).__name__):
            return 0
    return 0 if isinstance(error, TimeoutError) else None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode") or None
    return getattr(error, "status", getattr(response, "status_code", None))


def file_system(url: str) -> tuple[Any, str]:
    """Return a URL's fsspec file system, and its path there."""
    import fsspec

    # aiohttp ignores HTTP_PROXY and its like by default.
    proxies = {"client_kwargs": {"trust_env": True}}
    options = {scheme: proxies for scheme in ("http", "https") if f"{scheme}://" in url}
    system_and_path: tuple[Any, str] = fsspec.core.url_to_fs(url, **options)
    return system_and_path

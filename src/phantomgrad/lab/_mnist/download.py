"""Fetch MNIST once, check it, and keep it in the user's cache."""

import gzip
import hashlib
import http.client
import os
import socket
import urllib.error
import zlib
from collections.abc import Callable
from pathlib import Path

from torch.hub import download_url_to_file

from phantomgrad._errors import InputError
from phantomgrad._files import writing

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"
# SHA-256 of the unpacked contents, which is the same however a mirror has packed them.
CHECKSUMS = {
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}
_MAX_BYTES = 1 << 26
_TIMEOUT = 30
_WAY_OUT = "Try another --mirror, or pass --data DIR with MNIST's four files."


def cache_folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root) / "phantomgrad" / "mnist"


def fetch(mirror: str, announce: Callable[[str], None]) -> Path:
    """The cache's folder, once every file in it is present and sound."""
    folder = cache_folder()
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    for name, checksum in CHECKSUMS.items():
        path = folder / f"{name}.gz"
        if _checksum(path) == checksum:
            continue
        url = f"{mirror.rstrip('/')}/{path.name}"
        announce(f"Downloading {url}")
        _download(url, path)
        if _checksum(path) != checksum:
            path.unlink()
            raise InputError(
                f"{url} fails its checksum: it is cut short, damaged or another file. {_WAY_OUT}"
            )
    return folder


def _download(url: str, path: Path) -> None:
    if not url.lower().startswith(("https://", "http://")):
        raise InputError(f"Cannot download {url}: it is not an http or https address. {_WAY_OUT}")
    usual = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT)  # torch would wait for a silent mirror for ever.
    try:
        download_url_to_file(url, str(path), progress=False)
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = error.reason if type(error) is urllib.error.URLError else error
        raise InputError(f"Cannot download {url}: {cause}. {_WAY_OUT}") from None
    finally:
        socket.setdefaulttimeout(usual)


def _checksum(path: Path) -> str | None:
    try:
        with gzip.open(path) as file:
            return hashlib.sha256(file.read(_MAX_BYTES)).hexdigest()
    except (OSError, EOFError, zlib.error):
        return None

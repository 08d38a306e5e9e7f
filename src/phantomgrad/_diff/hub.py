"""Models on the Hugging Face hub, which are fetched into the hub's usual cache."""

import re
from dataclasses import dataclass
from pathlib import Path

from phantomgrad._errors import InputError

_NAME = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>\S+))?")
_FILE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".distcp", ".json")


@dataclass(frozen=True)
class Model:
    """A repository at a branch, tag or commit."""

    repo: str
    revision: str | None

    def fetch(self, file: str) -> Path | None:
        """The local copy of one of its files, or None if there is none to be had."""
        try:
            from huggingface_hub import errors, hf_hub_download
        except ImportError:
            raise InputError(
                f"There is no file or folder {self.repo}. To fetch a model of that name from the "
                "Hugging Face hub, run `pip install huggingface_hub`."
            ) from None
        try:
            return Path(hf_hub_download(self.repo, file, revision=self.revision))
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError:
            raise InputError(
                f"{self.repo} is gated on the Hugging Face hub. Ask for access on its page, then "
                "log in with `hf auth login` or set HF_TOKEN."
            ) from None
        except errors.RevisionNotFoundError:
            raise InputError(
                f"{self.repo} has no revision {self.revision or 'main'!r} on the Hugging Face hub. "
                "After the @, give a branch, a tag or a commit."
            ) from None
        except errors.RepositoryNotFoundError:
            raise InputError(
                f"There is no file or folder {self.repo}, and no such model on the Hugging Face "
                "hub. If it is private, log in with `hf auth login` or set HF_TOKEN."
            ) from None
        except Exception as error:  # Its HTTP client's errors share no base class.
            cause = " ".join(str(error).split()) or type(error).__name__
            raise InputError(
                f"There is no file or folder {self.repo}, and the hub did not give it: {cause}"
            ) from None


def model(name: str) -> Model | None:
    """The model `team/name@revision`, unless that is a path, or looks like a mistyped one."""
    path = Path(name)
    if path.exists() or path.suffix in _FILE_SUFFIXES:
        return None
    match = None if len(path.parts) > 1 and path.parent.is_dir() else _NAME.fullmatch(name)
    return Model(match["repo"], match["revision"]) if match else None

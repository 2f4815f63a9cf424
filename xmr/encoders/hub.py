"""Complete snapshots from the Hugging Face hub."""

from __future__ import annotations

import contextlib
import glob
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from xmr.core.errors import RunError, UserError

CONFIG_PATTERNS = ("*.json", "*.txt", "*.model")
OTHER_RUNTIMES = ("onnx/*", "openvino/*", "coreml/*")


@dataclass(frozen=True)
class WeightLayout:
    """Where a library stores a model's weights."""

    patterns: tuple[str, ...]  # file names, in order of preference
    has_subdirectories: bool = False

    def select_files(self, paths: Iterable[str]) -> list[str]:
        """In each directory, the paths that match the most preferred pattern."""
        paths_by_directory = defaultdict(list)
        for path in map(PurePosixPath, paths):
            if self.has_subdirectories or len(path.parts) == 1:
                paths_by_directory[path.parent].append(path)
        selected: list[str] = []
        for siblings in paths_by_directory.values():
            matches = ([str(path) for path in siblings if path.match(pattern)] for pattern in self.patterns)
            selected += next(filter(None, matches), [])
        return selected


def download_snapshot(
    model: str, revision: str | None, layout: WeightLayout | None = None, allow_unverified: bool = False
) -> Path:
    """Return the directory with the model's configuration files, and the weights of `layout` if given.

    A cached snapshot is used without a request if it has all those files of the repository's cached
    listing. Other libraries leave partial snapshots with no listing, which are completed first. If that
    fails, `allow_unverified` accepts a snapshot that has weights, such as one copied to an offline machine.
    """
    with contextlib.suppress(Exception):  # the online attempt reports any error that persists
        return _fetch_files(model, revision, layout, offline=True)
    try:
        return _fetch_files(model, revision, layout, offline=False)
    except UserError:
        raise
    except Exception as error:  # the HTTP libraries' exceptions have no common base class
        if allow_unverified and layout and (directory := _find_unverified_snapshot(model, revision, layout)):
            return directory
        raise _translate_error(error, model, revision) from error


def _fetch_files(model: str, revision: str | None, layout: WeightLayout | None, offline: bool) -> Path:
    from huggingface_hub import get_cached_repo_tree, snapshot_download

    def fetch(revision: str | None, patterns: Iterable[str]) -> Path:
        directory = snapshot_download(
            model,
            revision=revision,
            allow_patterns=list(patterns),
            ignore_patterns=list(OTHER_RUNTIMES),
            local_files_only=offline,
        )
        return Path(directory)

    # `snapshot_download` checks a cached snapshot against the listing only if that is cached too, and it
    # returns the cached snapshot when the hub is unreachable. `get_cached_repo_tree` raises in that case.
    directory = fetch(revision, CONFIG_PATTERNS)
    listing = get_cached_repo_tree(model, revision=directory.name)
    if layout is None:
        return directory
    if not (weight_files := layout.select_files(file.path for file in listing)):
        raise UserError(f"{model} has no weights named {' or '.join(layout.patterns)}. Name another encoder.")
    return fetch(directory.name, map(glob.escape, weight_files))


def _find_unverified_snapshot(model: str, revision: str | None, layout: WeightLayout) -> Path | None:
    from huggingface_hub import snapshot_download

    with contextlib.suppress(OSError, ValueError):
        directory = Path(
            snapshot_download(
                model,
                revision=revision,
                allow_patterns=list(CONFIG_PATTERNS),
                ignore_patterns=list(OTHER_RUNTIMES),
                local_files_only=True,
            )
        )
        if layout.select_files(file.name for file in directory.iterdir()):
            return directory
    return None


def _translate_error(error: Exception, model: str, revision: str | None) -> Exception:
    from huggingface_hub import errors

    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if isinstance(error, errors.RevisionNotFoundError):
        return UserError(f"The encoder {model} has no revision {revision!r} on the Hugging Face hub.")
    if isinstance(error, errors.HFValidationError) or getattr(response, "status_code", 0) in (401, 403, 404):
        return UserError(
            f"There is no encoder {model!r}, as a local path or on the Hugging Face hub. "
            "Check the name; a private or gated model needs HF_TOKEN."
        )
    unreachable = (errors.LocalEntryNotFoundError, errors.CachedRepoTreeNotFoundError, errors.HfHubHTTPError)
    if isinstance(error, unreachable):
        return RunError(
            f"The encoder {model} is not completely cached and the Hugging Face hub cannot be reached. "
            "Connect once, set HF_ENDPOINT to a mirror, or name a local directory as the encoder."
        )
    return RunError(f"The encoder {model} could not be downloaded: {type(error).__name__}: {error}")

"""Loading from the Hugging Face hub and its cache, with the hub's errors and logging."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging import ERROR
from pathlib import Path
from typing import TypeVar

from sea_eval.errors import InputError

T = TypeVar("T")


def load_cache_first(
    name: str, load: Callable[..., T], download: Callable[[str], None] | None = None
) -> T:
    """Load a transformers model from the local cache, and contact the hub only if that fails.

    Args:
        name: A repository on the hub, or a local directory.
        load: Called as `load(name, **options)`. It must pass `options` to every `from_pretrained`
            call; they disable remote code and control network access. Its logging is suppressed.
        download: Fills the cache for `name`. By default `load` downloads its own files.

    Returns:
        The result of `load`.

    Raises:
        Exception: Any error of `load` or `download`; `describe_error` formats it.
    """
    load_silently = suppress_logging()(load)
    try:
        return load_silently(name, local_files_only=True, trust_remote_code=False)
    except (OSError, ValueError) as error:  # a missing tokenizer file raises ValueError
        if isinstance(error, InputError) or Path(name).is_dir():
            raise
    if download:
        download(name)
    return load_silently(name, local_files_only=bool(download), trust_remote_code=False)


@contextmanager
def set_hub_access(allowed: bool) -> Iterator[None]:
    """Put the hub client in offline mode for the duration of the context, unless `allowed`."""
    from huggingface_hub import constants

    # The client reads its environment variable only once, when it is imported.
    was_offline = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = was_offline or not allowed
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Suppress the warnings and progress bars of transformers for the duration of the context."""
    from transformers.utils import logging

    verbosity, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(ERROR)
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()  # type: ignore[no-untyped-call]


def describe_error(error: Exception) -> str:
    """Describe a model-loading error in one line, with the fix if the hub caused it."""
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
        cause = "this run is offline" if constants.HF_HUB_OFFLINE else "the download failed"
        return f"the weights are not cached and {cause}; check the model name, and run once online"
    if isinstance(error, errors.HfHubHTTPError):
        return (
            f"the hub returned HTTP {error.response.status_code}; check the model name, and set"
            " HF_TOKEN if the model is private"
        )
    return str(error).strip().partition("\n")[0] or type(error).__name__

"""Progress of an importance computation, counted in chains."""

import contextlib
from collections.abc import Callable, Iterator

from tqdm.auto import tqdm

# Receives the number of chains finished since its last call, which may be a fraction.
ProgressCallback = Callable[[float], object]


def ignore_progress(chain_count: float) -> None:
    pass


@contextlib.contextmanager
def show_progress(description: str, chain_count: int) -> Iterator[ProgressCallback]:
    """Shows a bar once the computation has taken a second, and removes it at the end."""
    bar_format = "{l_bar}{bar}| {elapsed}<{remaining}"
    options = {"bar_format": bar_format, "delay": 1, "leave": False, "miniters": 0}
    with tqdm(desc=description, total=chain_count, **options) as bar:
        # Rounding errors must not take the count past the total.
        yield lambda count: bar.update(min(count, chain_count - bar.n))

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tqdm import tqdm

from ..engine.log import OnProgress


@contextmanager
def byte_bar(label: str) -> Iterator[OnProgress]:
    """Appears with the first report, so that work which is not needed shows nothing."""
    bar: tqdm | None = None

    def report(done: int, total: int) -> None:
        nonlocal bar
        if not total:
            return
        if bar is None or done < bar.n or total != bar.total:  # a new pass, such as hashing what has just arrived
            stack.close()
            bar = stack.enter_context(tqdm(desc=label, initial=done, total=total, unit="B", unit_scale=True))
        bar.update(done - bar.n)

    with ExitStack() as stack:
        yield report

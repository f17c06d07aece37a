from collections.abc import Callable

OnProgress = Callable[[int, int], None]  # given what is done and the total; it may raise to interrupt


def unreported(done: int, total: int) -> None:
    pass

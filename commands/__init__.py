"""The command line's subcommands. Each has `describe`, which adds its arguments, and `run`."""

__all__: list[str] = []

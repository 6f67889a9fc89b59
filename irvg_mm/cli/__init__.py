"""The `irvg` command.

Each subcommand is a module with an entry in `main.COMMANDS`. Its docstring is the description in
`--help`, and it defines `add_arguments(parser)` and `run(args) -> int | None`. Commands import
heavy libraries inside `run`, so that `--help` and argument errors are fast.
"""

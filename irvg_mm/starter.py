"""Entry point of `python -m irvg_mm.starter`, which builds the starter model's training data."""

from irvg_mm.cli.starter import main

if __name__ == '__main__':
    main()

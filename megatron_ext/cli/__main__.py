"""Run `sagpt` as `python -m megatron_ext.cli`."""

from megatron_ext.cli import main

if __name__ == "__main__":
    raise SystemExit(main())

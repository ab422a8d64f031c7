"""Find the fastest tiles for a model's layers on this GPU, and use them from now on."""

import argparse

from cute_lowbit.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a checkpoint's folder or hub id")
    options.add_layer_arguments(parser)
    add("--dtype", choices=options.DTYPES, help="of the activations (default: the checkpoint's or format's)")


def run(args: argparse.Namespace) -> int:
    """The exit status is 1 if any tile was wrong or failed."""
    shapes = options.layer_shapes(args.shapes)
    if not (args.model or shapes):
        raise ValueError("there is nothing to tune; give MODEL or --shapes")
    from cute_lowbit.measure import tuner

    return int(tuner.tune_all(options.words(args.formats), shapes, args.model, args.dtype) > 0)

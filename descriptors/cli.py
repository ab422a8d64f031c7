"""The command line: `python -m descriptors`."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Iterator, Sequence

from .draw import Picture
from .explain import Reading, compare, explain, likeliest_kind, read_instruction, read_smem
from .kinds import KINDS
from .smem import as_arch
from .swizzle import MODES, as_mode
from .tile import Tile
from .words import Word, parse_word

_EXAMPLES = """examples:
  python -m descriptors 0x08210490 --kind f16          an instruction descriptor
  python -m descriptors 0x4000404000010000             a shared-memory descriptor
  python -m descriptors 0x08210490 0x08200490          the fields in which two words differ
  python -m descriptors tile --bits 16 --swizzle 64B   a tile's swizzle and banks

The exit status is 0 if every word is legal, 1 if one is not, and 2 for bad arguments."""
_WORD_HELP = "hex, decimal or negative; separators, suffixes and PTX's {low, high} are fine"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m descriptors",
        description="Explain tensor-core descriptors. With bare words, the command may be left out.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, count, about in (
        ("explain", "+", "show a word's bit fields and whether it is legal"),
        ("compare", 2, "show the fields in which two words differ"),
    ):
        command = commands.add_parser(name, help=about, description=about)
        command.add_argument("words", nargs=count, metavar="WORD", help=_WORD_HELP)
        _add_word_options(command)
    about = "draw a tile's swizzle and bank pattern"
    _add_tile_options(commands.add_parser("tile", help=about, description=about))
    return parser


def _add_word_options(command: argparse.ArgumentParser) -> None:
    form = command.add_mutually_exclusive_group()
    form.add_argument("--kind", type=_kind, choices=KINDS, help="an instruction descriptor of this kind")
    form.add_argument("--arch", help="a shared-memory descriptor for sm90 or sm100")
    command.add_argument("--cta-group", type=int, choices=(1, 2), help="the instruction's cta_group")
    command.add_argument("--ws", action=argparse.BooleanOptionalAction, help="whether the instruction is .ws")
    command.add_argument("--block", type=int, choices=(16, 32), help="elements per scale")


def _kind(text: str) -> str:
    return text.lower().rpartition("::")[2]  # Also as pasted from PTX: .kind::f16


def _add_tile_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--bits", type=int, default=16, help="element width: 4, 8, 16 (default) or 32")
    command.add_argument("--rows", type=int, help="extent along M or N (default: the smallest)")
    command.add_argument("-k", "--k", type=int, help="elements along K (default: the smallest)")
    command.add_argument("--major", default="K", help="the contiguous mode: K (default) or MN")
    command.add_argument("--swizzle", default="128B", help=f"{', '.join(MODES)} (default: 128B)")
    command.add_argument("--atom-order", default="MN", help="where the next atom lies: MN (default) or K")
    command.add_argument("--sparse", action="store_true", help="the tile is B of a sparse product")
    command.add_argument("--arch", default="sm100", help="sm90 or sm100 (default)")
    command.add_argument("--start", default="0", help="the tile's byte address (default: 0)")
    command.add_argument("--lines", type=int, default=16, help="most lines in a picture (default: 16)")
    command.add_argument("--color", action=argparse.BooleanOptionalAction, help="default: on in a terminal")


def _readings(words: Sequence[Word], args: argparse.Namespace) -> list[Reading]:
    qualifiers = (args.cta_group, args.ws, args.block)
    is_instruction = args.kind or any(qualifier is not None for qualifier in qualifiers)
    if args.arch and is_instruction:
        raise ValueError("--arch is for shared-memory descriptors, which take no instruction qualifiers")
    if args.arch or (not is_instruction and any(word.wide for word in words)):
        values = [word.unsigned(64) for word in words]
        return [read_smem(value, as_arch(args.arch or _likeliest_arch(value))) for value in values]
    values = [word.unsigned(32) for word in words]
    kind = args.kind or likeliest_kind(values, *qualifiers)
    return [read_instruction(value, kind, *qualifiers) for value in values]


def _likeliest_arch(word: int) -> str:
    return "sm100" if word >> 46 & 7 else "sm90"


def _guesses(reading: Reading, args: argparse.Namespace) -> Iterator[str]:
    """Own up to what was assumed, because the same bits can be a legal word of another format."""
    if reading.bits == 64 and not args.arch and reading.word >> 46 & 7 == 0:
        yield "Taken for sm90 because bit 46 is clear; tcgen05 needs it set. --arch chooses."
    if reading.bits == 32 and not args.kind:
        yield "The kind is not in the word, so it was guessed. Give --kind, or --arch for shared memory."
        if reading.faults and not read_smem(reading.word << 32, "sm100").faults:
            yield f"It could be the high half of a shared-memory word: try '{{0, {reading.hex}}}'."
        for kind in KINDS:
            other = read_instruction(reading.word, kind, args.cta_group, args.ws, args.block)
            if other.summary and other.title != reading.title:
                yield f"also legal: {other.summary}"


def _run_words(args: argparse.Namespace) -> int:
    if len(args.words) > 2:
        raise ValueError(f"got {len(args.words)} words, but takes one or two; quote a word that has spaces")
    readings = _readings([parse_word(text.strip()) for text in args.words], args)
    print(*(compare(*readings) if len(readings) == 2 else explain(readings[0])), sep="\n")
    guesses = list(_guesses(readings[0], args))
    for line in guesses[:1] if len(readings) == 2 else guesses:
        print(line)
    for text, reading in zip(args.words, readings, strict=True):
        if reading.faults and re.fullmatch(r"[1-9]\d{6,7}|[1-9]\d{15}", text):
            print(f"{text} was read as decimal; if it is hex, write 0x{text}.")
    return int(any(reading.faults for reading in readings))


def _run_tile(args: argparse.Namespace) -> int:
    if args.lines < 1 or args.bits < 1:
        raise ValueError(f"--lines and --bits must be positive, got {args.lines} and {args.bits}")
    by_width = {"0": "none", "16": "none", "32": "32B", "64": "64B", "128": "128B"}
    mode = as_mode(by_width.get(args.swizzle, args.swizzle))
    line, k_slice = mode.width * 8 // args.bits, (512 if args.sparse else 256) // args.bits
    rows, k = (8, max(line, k_slice)) if args.major.upper() == "K" else (max(line, 8), k_slice)
    rows, k = rows if args.rows is None else args.rows, k if args.k is None else args.k
    options = {"atom_order": args.atom_order, "sparse": args.sparse, "arch": args.arch}
    tile = Tile(args.bits, rows, k, args.major, mode.name, **options)
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") if args.color is None else args.color
    print(*Picture(tile, parse_word(args.start).value, args.lines, colour).draw(), sep="\n")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    # A leading space keeps argparse from taking a word such as -0x7fff for an option.
    arguments = [re.sub(r"^(?=-\d)", " ", text) for text in (sys.argv[1:] if argv is None else argv)]
    if not arguments:
        arguments = ["--help"]
    elif arguments[0] not in ("explain", "compare", "tile", "-h", "--help"):
        arguments.insert(0, "explain")
    parser = _parser()
    args, rest = parser.parse_known_args(arguments)
    if args.command == "explain" and not any(text.startswith("-") for text in rest):
        args.words += rest  # A second word, after an option.
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        return _run_tile(args) if args.command == "tile" else _run_words(args)
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130

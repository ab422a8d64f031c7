"""`python -m descriptors`, as a user types it."""

import random
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from descriptors import Tile
from descriptors.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main(arguments)
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("word", "spellings"),
    [
        ("0x08210490", ["0X8210490U", "136381584", "136,381,584", "08210490", "8210490h", "0x0821'0490u32"]),
        (
            "0x08210490",
            ["0n136381584", "0b1000_0010_0001_0000_0100_1001_0000", " 136381584;\r\n", "+136381584"],
        ),
        ("0x88200490", ["-2011167600", "-0x77dffb70", "\N{MINUS SIGN}2_011_167_600", "2283799696u"]),
        ("0x4000404000010000", ["4611756662049538048", "0x4000_4040_0001_0000ULL", "40004040`00010000"]),
        ("0x4000404000010000", ["0x40004040 00010000", "{65536, 1073758272}", "4611756662049538048i64"]),
        ("0xc000401000010000", ["-4611615580963667968", "-4611615580963667968LL", "{0x10000, -1073725424}"]),
        ("0x0000000000080000", ["0x0000000000080000", "524288ull"]),
    ],
)
def test_spellings_of_a_word(run, word, spellings):
    for spelling in spellings:
        status, text = run(spelling)
        assert (status, text.partition(":")[0]) == (0, word), spelling


def test_a_sign_extended_instruction_word(run):
    assert run("0xffffffff88200490", "--kind", ".kind::f16") == run("0x88200490", "--kind", "f16")


@pytest.mark.parametrize("word", ["0x08210490", "0xffffffff", "0x4000404000010000", "0x4000004000010000"])
def test_the_table_shows_every_bit_once(run, word):
    rows = re.findall(r"^(\d+)\S*\s+\w+\s+([01]+)\s", run(word)[1], re.MULTILINE)
    assert sum(int(bits, 2) << int(low) for low, bits in rows) == int(word, 16)
    assert sum(len(bits) for _, bits in rows) == 4 * (len(word) - 2)


def test_every_broken_rule_is_listed(run):
    status, text = run("0x080a24e0", "--kind", "i8")
    assert (status, re.findall(r"ILLEGAL, rule '(\w+)'", text)) == (1, ["reserved", "N", "negate"])


def test_qualifiers_decide_legality(run):
    assert [run("0x08020490", "--cta-group", group)[0] for group in "12"] == [0, 1]


def test_guesses_are_admitted(run):
    assert "guessed" in run("0x08210490")[1] and "kind::f8f6f4" in run("0x08210490")[1]
    assert "guessed" not in run("0x08210490", "--kind", "f16")[1]
    assert "kind::i8" in run("0x08100420")[1]
    assert "{0, 0x40004040}" in run("0x40004040")[1]
    assert "bit 46 is clear" in run("0x4000004000010000")[1]
    assert run("0x4000004000010000", "--arch", "sm_100a")[0] == 1
    assert "write 0x4000404000010000" in run("4000404000010000")[1]


def test_compare_shows_only_the_differences(run):
    status, text = run("compare", "0x08210490", "0x08100490")
    assert (status, re.findall(r"^\d\S*\s+(\w+)\s+(\w+)\s+(\w+)$", text, re.MULTILINE)) == (
        0,
        [("b_major", "MN", "K"), ("n", "128", "64")],
    )
    assert run("0x08210490", "--kind", "f16", "0x08100490")[1] in text
    assert "+2 on the word" in run("0x4000404000010000", "0x4000404000010002")[1]
    assert "equal" in run("0x08210490", "136381584")[1]


@pytest.mark.parametrize(
    ("bits", "major", "swizzle"),
    [(16, "K", "128B"), (4, "K", "32B"), (8, "MN", "64B"), (16, "K", "none"), (32, "MN", "128B_BASE32B")],
)
def test_the_picture_puts_each_piece_at_its_address(run, bits, major, swizzle):
    options = f"--bits {bits} --major {major} --swizzle {swizzle} --rows 64 -k 64 --start 0x800 --lines 999"
    status, text = run("tile", *options.split())
    tile = Tile(bits, 64, 64, major, swizzle)
    cells = [cell for line in text.splitlines() if line.startswith("0x") for cell in line.split()[1:]]
    addresses = [tile.address(*map(int, cell.split(",")), 0x800) for cell in cells]
    assert (status, addresses) == (0, list(range(0x800, 0x800 + tile.nbytes, 16)))
    assert "no bank conflict (" in text and "\x1b" not in text


def test_a_swizzle_may_be_given_as_its_width(run):
    for width, name in (("0", "none"), ("64", "64B")):
        assert run("tile", "--swizzle", width) == (0, run("tile", "--swizzle", name)[1])


def test_colour_adds_nothing_but_colour(run):
    coloured = run("tile", "--color")[1]
    assert "\x1b[" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured).split() == run("tile")[1].split()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0xg", "not a word"),
        ("''", "not a word"),
        ("0x14000404000010000", "64 bits"),
        ("0x4000404000010000 --kind f16", "32 bits"),
        ("1 2 3", "quote"),
        ("1 --arch sm80", "neither wgmma nor tcgen05"),
        ("1 --arch sm90 --ws", "--arch"),
        ("tile --rows 12", "8 or 16"),
        ("tile --bits 0", "positive"),
        ("tile --start 512", "0 or 1024"),
    ],
)
def test_bad_input_gets_one_line(run, line, message):
    status, text = run(*shlex.split(line))
    assert (status, text.count("\n")) == (2, 1) and message in text


def test_random_words_get_a_verdict(run):
    rng = random.Random(0)
    for _ in range(100):
        status, text = run(*(hex(rng.getrandbits(rng.choice([32, 64]))) for _ in range(rng.choice([1, 2]))))
        assert status == ("ILLEGAL" in text)


def test_the_transcripts_in_the_docs_are_true(run):
    page = (ROOT / "docs" / "descriptors.md").read_text(encoding="utf-8")
    transcripts = re.findall(r"```console\n\$ python -m descriptors ([^\n]*)\n(.*?)```", page, re.DOTALL)
    assert transcripts
    for line, shown in transcripts:
        assert run(*shlex.split(line))[1] == shown


def test_the_module_runs_without_site_packages():
    command = [sys.executable, "-S", "-m", "descriptors", "-1"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "") and "ILLEGAL" in result.stdout

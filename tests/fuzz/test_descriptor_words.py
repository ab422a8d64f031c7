"""A damaged command line of `python -m descriptors` gets a verdict, a picture or a message."""

import random

from descriptors import cli
from tests.fuzz import mutations

LINES = (
    ["0x08210490", "--kind", "f16", "--cta-group", "2"],
    ["0x4000_4040_0001_0000ull", "--arch", "sm100"],
    ["{0x10000, 1073758272}", "-2011102064"],
    ["compare", "08210490h", "0b1000001000000000010010010000", "--block", "16"],
    ["tile", "--bits", "16", "--rows", "64", "-k", "64", "--swizzle", "64B", "--start", "0x400"],
    ["tile", "--major", "MN", "--atom-order", "K", "--arch", "sm90", "--lines", "4"],
)


def damaged(word, choose):
    """Words are mostly one piece, so a digit changes too."""
    at = choose.randrange(len(word))
    return choose.choice([mutations.text(word, choose), word[:at] + choose.choice("0179fx") + word[at + 1 :]])


@mutations.seeds
def test_mutations(seed, capsys):
    choose, statuses = random.Random(seed), set()
    for _ in range(400):
        line = list(choose.choice(LINES))
        at = choose.choice([at for at, word in enumerate(line) if not word.startswith("--")])
        line[at] = damaged(line[at], choose)
        try:
            status = cli.main(line)
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        assert "error: " in err if status == 2 else out and not err, line
        statuses.add(status)
    assert statuses == {0, 1, 2}

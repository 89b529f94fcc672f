"""Lists of indices and offsets, as people, spreadsheets and programs save them."""

from pathlib import Path

import numpy as np
import pytest
from support.cli import fails, succeeds

from gemmsmith._cli import lists


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(contents):
    Path("list.csv").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return lists.read("--gather", "list.csv").tolist()


def refusal(contents):
    with pytest.raises(ValueError, match=r"list\.csv") as caught:
        read(contents)
    return str(caught.value)


@pytest.mark.parametrize(
    "contents",
    [
        "0,2,7",
        "0;2;7\n",
        "0,2,7\n,,\n",
        "0\t2\t7\t\n",
        "0,2, 7,",
        "[0, 2, 7]\n",
        "[\n  0,\n  2,\n  7\n]",
        "(0, 2, 7,)",
        "[0 2\n 7]",
        "[0. 2. 7.]",
        "0, 2,\n7",
        '"0"\n"2"\n"7"\n',
        "0,,\n2,,\n7,,\n",
        "0\n, 2\n, 7",
        "\ufeff# offsets, of 2 groups\r\n\r\n0,\r\n\t2  # the first\r\n\r\n7\r\n",
        "# old\r0\r2\r7",
        "0\r\n2\r\n7\r\n".encode("utf-16"),
        "# ROWS\n# \n# N/A are gone!\n0.000000000000000000e+00\n2.000000000000000000e+00\n7.000000000000000000e+00\n",
        "0.000\n2.000\n7.000\n",
        "#rows\n#\n0\n#5\n2 #the second\n#TODO check these\n#索引\n7",
        "########\n# rows\n########\n0\n## the rest ##\n2\n7",
    ],
)
def test_the_same_list_in_many_forms(contents):
    assert read(contents) == [0, 2, 7]


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        ("0,1,200,300", [0, 1, 200, 300]),
        ("0, 1, 200", [0, 1, 200]),
        ("099,100,005", [99, 100, 5]),
        ("0 1 2 3\n4 5", [0, 1, 2, 3, 4, 5]),
        ("0, 1,\n2, 3", [0, 1, 2, 3]),
        ("[0 1\n 2 3]", [0, 1, 2, 3]),
        ("-1\n1e+05\n1.234560e+05", [-1, 100000, 123456]),
    ],
)
def test_lists_that_only_resemble_a_mistake(contents, expected):
    assert read(contents) == expected


@pytest.mark.parametrize(
    "cell",
    "#N/A #n/a #REF! #DIV/0! #VALUE! #NAME? #SPILL! #Error #### #NV #WERT! #¿NOMBRE? #¡REF! #Н/Д #GETTING_DATA".split(),  # noqa: SIM905
)
def test_a_spreadsheets_error_is_no_comment(cell):
    for contents, line in ((f"2\n{cell}\n1\n", 2), (f"# rows\n{cell}\n1", 2), (f"2,{cell},1", 1), (f"2 1 {cell}", 1)):
        assert f"has {cell!r} on line {line}, which looks like a spreadsheet's error" in refusal(contents)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("2\n#N/A Invalid Field\n", "'#N/A' on line 2"),
        ("2\n1.#INF\n", "'#INF' on line 2"),
        ("0,2\n1,0\n2,1\n", "'0,2' on line 1, which is a second column"),
        (",0\n0,2\n1,0\n", "'0,2' on line 2, which is a second column"),
        ("2\n,\n1\n", "on line 2, where a cell is empty"),
        ("0 2\n1 0\n2", "second column"),
        ("0\t2\t5\n1\t0\t5\n", "second column"),
        ("0;2\n1;0\n", "second column"),
        ("0,2,\n1,0,\n", "second column"),
        ("2,\n0,5\n1,\n", "'0,5' on line 2"),
        ("2,\n0,\n1,5\n", "'1,5' on line 3"),
        ("2,5,\n0,,\n", "second column"),
        ("0,2,5\n1,0,\n", "second column"),
        ("0\n999\n1,000\n", "'1,000' on line 3"),
        ("0\n1 234\n", "'1 234' on line 2"),
        ("2,0\n1,0\n", "a separator in it"),
        ("1,000", "'1,000' on line 1, which may be one number"),
        ("[0, 1,200, 2,400]", "'1,200' on line 1"),
        ("0;1\u202f200", "may be one number"),
        ("0\n500\n1.000\n", "'1.000' on line 3"),
        ("2,0;1,0", "'2,0' on line 1"),
        ("0,2 1,0 2,1", "'0,2' on line 1"),
        ('0\n"1,000"', "on line 2, but must be integers"),
        ("0\n1.23E+05", "'1.23E+05' on line 2, whose last digits were rounded"),
        ("0,,2", "on line 1, where a cell is empty"),
        ("0,2,,", "a cell is empty"),
        ("0\t\t2", "a cell is empty"),
        ("0,\n,\n2,\n", "on line 2, where a cell is empty"),
        (",0", "a cell is empty"),
        ('0\n""\n2', "on line 2"),
        (
            "row\n0\n2",
            "'row' on line 1, but must be integers with commas or white space between them. If the line is a",
        ),
        ("0\nNA\n2", "'NA' on line 2"),
        ("0 2.5", "'2.5' on line 1"),
        ("[  0   1   2 ... 997 998 999]", "'...' on line 1, so it was cut short"),
        ("[[0, 1], [2, 3]]", "Flatten it"),
        ("[0, 1", "one pair of brackets"),
        ("# none\n", "nothing in it"),
        (b"\x80\x04", "is not text"),
        pytest.param(b"0 " * 2**23 + b"0", "limit of 16777216 bytes. Save it as .npy", id="too long"),
    ],
)
def test_a_doubtful_list_is_refused_with_the_cause(contents, cause):
    assert cause in refusal(contents)


def test_the_commands_read_their_lists_so():
    np.save("a", np.float32([[1], [2], [3]]))
    np.save("b", np.float32([[1]]))
    np.savetxt("rows.txt", [2, 0], header="ROWS\nof a")
    succeeds("run a.npy b.npy --gather rows.txt -o y.npy")
    assert np.load("y.npy").tolist() == [[3], [1]]
    Path("rows.txt").write_text("0\n#REF!\n3\n")
    for line in ("run a.npy b.npy -o y.npy --gather", "explain -m 3 -n 8 -k 8 --offsets"):
        assert "is rows.txt, which has '#REF!' on line 2" in fails(f"{line} rows.txt")

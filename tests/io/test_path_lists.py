import pytest

from shared_ops.io.path_lists import read_list
from shared_ops.utils.errors import UsageError


def read_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "list.csv").write_bytes(text.encode(encoding))
    return read_list(tmp_path / "list.csv", lambda row: "path" in row)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("row", [["Müller.nii", "5 µm"], ["ÉÉ.nii", "€"], ["œuf.nii", "±½"]])
def test_each_encoding_gives_the_same_cells(tmp_path, encoding, row):
    text = "path\tnote\r\n" + "\t".join(row) + "\r\n"
    assert read_text(tmp_path, text, encoding) == (["path", "note"], [row])


@pytest.mark.parametrize(
    ("text", "line_number"),
    [
        ('path,note\na.nii,"x\nb.nii,y\nc.nii,z\n', 2),
        ('path,note\na.nii,x\nb.nii,"y\nc.nii,"z"\n', 3),
        ('path;note\na.nii;"1\n2"\nb.nii;"y', 4),
        ('"a.nii\nb.nii\n', 1),
        ('note,"path\nx,a.nii\n', 1),
    ],
)
def test_an_unclosed_quote_is_rejected_with_its_line_number(tmp_path, text, line_number):
    with pytest.raises(
        UsageError, match=f"list.csv: the row at line {line_number} has an unclosed"
    ):
        read_text(tmp_path, text)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_quoted_cells_keep_line_breaks_and_quotes(tmp_path, delimiter):
    text = 'path|note\n"a.nii"|"1\n2"\n"b.nii" |5" disk\nc.nii|"say ""x"""'
    _, rows = read_text(tmp_path, text.replace("|", delimiter))
    assert rows == [["a.nii", "1\n2"], ["b.nii", '5" disk'], ["c.nii", 'say "x"']]

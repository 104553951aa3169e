"""`CSVLogger`, given a file that a person or another run has written to."""

import numpy as np
import pytest

from autocast import layers, train


def logged(path, text, **options):
    """Return the file after epoch 2, whose loss is 1."""
    path.write_bytes(text)
    model = train.Sequential([layers.Dense(1, kernel_initializer="zeros")])
    model.compile(train.SGD(0), "mse")
    x, logger = np.ones((1, 1)), train.callbacks.CSVLogger(path, **options)
    model.fit(x, x, initial_epoch=2, epochs=3, verbose=0, callbacks=logger)
    return path.read_bytes()


@pytest.mark.parametrize(
    ("text", "added"),
    [
        (b"", b"epoch,loss\r\n2,1.0\r\n"),
        (b'\xef\xbb\xbf"epoch","loss"\n"1","8"\n', b"2,1.0\r\n"),
        (b"epoch,loss\r\n0,9\r\n1,8", b"\r\n2,1.0\r\n"),
        (b"epoch,loss\r0,9\r1,8\r", b"2,1.0\r\n"),
        (b"epoch,loss\n1,8\n,\n\n", b"2,1.0\r\n"),
        (b"epoch,loss,,loss\n1,8,a,b\n", b"2,1.0,,NA\r\n"),
    ],
)
def test_a_row_is_appended_to_the_same_file(text, added, tmp_path):
    (path := tmp_path / "log").touch()
    with open(path, "rb") as follower:
        assert logged(path, text) == follower.read() == text + added


def test_a_rewrite_keeps_every_cell_of_earlier_epochs(tmp_path):
    text = b"epoch,a,,a\n3,x\n1,b,c,d,e\n2,x\n,\n0,f"
    expected = b"epoch,a,,a,,loss\n1,b,c,d,e,NA\n,,,,,\n0,f,NA,NA,NA,NA\n2,NA,,NA,,1.0\n"
    assert logged(tmp_path / "log", text).replace(b"\r", b"") == expected


def test_append_deletes_nothing(tmp_path):
    found = logged(tmp_path / "log", b"epoch,auc\n2,5\n10,6", append=True)
    assert found == b"epoch,auc,loss\r\n2,5,NA\r\n10,6,NA\r\n2,NA,1.0\r\n"


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (b"epoch,note\n0,caf\xe9\n", "save it in UTF-8"),
        (b"epoch\n0.00\n", "'0.00'.*write its epochs as integers"),
        (b"epoch;loss\n0;9,5\n", "pass its separator"),
        (b'epoch,note\n0,"x\n1,\n', "check its quotes"),
    ],
)
def test_a_refusal_says_what_to_mend(text, advice, tmp_path):
    with pytest.raises(ValueError, match=advice):
        logged(path := tmp_path / "log", text)
    assert path.read_bytes() == text

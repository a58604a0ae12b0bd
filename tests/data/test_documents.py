from pathlib import Path

import numpy as np

from mpcore.data import Loader, load_tokenizer
from mpcore.data.indexed import write_index
from tests.data.helpers import make_blend


def test_documents_begin_where_the_index_says(tmp_path):
    """Two sentences make the first document, and the third document is empty."""
    np.arange(21, dtype="<i4").tofile(tmp_path / "x.bin")
    with Path(tmp_path, "x.idx").open("wb") as index:
        write_index(index, np.dtype("<i4"), np.array([2, 3, 3, 0, 1, 12]), np.array([0, 1, 1, 1, 1, 1], bool))
    (batch,) = Loader(make_blend(str(tmp_path / "x"), document_mask=True), 6, dp_rank=0, dp_size=1, limit=5)
    assert sorted(batch.tokens[batch.document_starts]) == [0, 5, 8, 9]
    assert not batch.document_starts[5].any()


def test_the_demo_has_a_document_after_each_end_of_text():
    blend = make_blend("demo", document_mask=True, seq_length=50_000, validation=True)
    (batch,) = Loader(blend, 2, dp_rank=0, dp_size=1, limit=2)
    ends = batch.tokens[:, :-1] == load_tokenizer("bytes").end_of_text
    assert ends.any() and (batch.document_starts[:, 1:] == ends).all()

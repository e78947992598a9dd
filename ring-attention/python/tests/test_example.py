"""The fine-tuning example, under torchrun, on a tiny model."""

import re
import runpy
from pathlib import Path

import pytest
import tiny
import torch
from ranks import torchrun
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

EXAMPLE = Path(__file__).parent.parent / "examples/finetune.py"


def test_documents_are_packed_with_their_own_positions():
    batches = runpy.run_path(EXAMPLE)["packed"]([[10, 11, 12, 13, 14], [], [20, 21]], 3)
    rows = [[x[0].tolist() for x in next(batches).values()] for _ in range(3)]
    assert rows == [
        [[10, 11, 12], [0, 1, 2], [-100, 11, 12]],
        [[13, 14, 20], [0, 1, 0], [-100, 14, -100]],
        [[21, 10, 11], [0, 0, 1], [-100, -100, 11]],
    ]


def test_a_file_gives_its_text_or_the_reason_why_not(tmp_path):
    read, path = runpy.run_path(EXAMPLE)["read"], tmp_path / "text"
    path.write_bytes("é\r\n".encode("utf-8-sig"))
    assert read(path) == "é\n"
    for data in ("é".encode("latin-1"), "a".encode("utf-16"), "a".encode("utf-16-le")):
        path.write_bytes(data)
        with pytest.raises(SystemExit, match="not text in UTF-8"):
            read(path)


def test_two_ranks_learn_a_text_and_save_the_model(tmp_path):
    tiny.model().save_pretrained(tmp_path / "model")
    letters = Tokenizer(models.BPE({letter: 2 + index for index, letter in enumerate("abcdefgh")}, []))
    PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text("abcdefgh" * 3)

    words = "text text --model model --tokens 40 --steps 12 --learning-rate 0.01 --output tuned"
    losses = [
        float(loss) for loss in re.findall(r"loss ([\d.]+)", torchrun(tmp_path, EXAMPLE, *words.split()))
    ]
    assert len(losses) == 12
    ids = torch.arange(2, 10)[None]
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")(ids, labels=ids).loss
    assert max(losses[-1], saved) < losses[0] / 4

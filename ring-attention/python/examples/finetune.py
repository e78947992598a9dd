"""Fine-tunes SmolLM2 on text files, packed into long sequences that the ranks share.

torchrun --standalone --nproc-per-node 2 finetune.py *.md --tokens 8192 --steps 10 --output finetuned
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import ring_attention as ra


def packed(documents: list[list[int]], tokens: int) -> Iterator[dict[str, Tensor]]:
    """Batches of one sequence, for ever. A document that does not fit goes on in the next."""
    stream = itertools.cycle(pair for document in documents for pair in enumerate(document))
    while True:
        positions, ids = torch.tensor(list(itertools.islice(stream, tokens))).T[:, None]
        # The rest of a document counts from 0 again, and no document predicts the next one's first token.
        positions = positions - positions[0, 0] * ((positions == 0).cumsum(1) == 0)
        yield {"input_ids": ids, "position_ids": positions, "labels": ids.where(positions > 0, -100)}


def read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(str(error)) from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise SystemExit(f"{path} is not text in UTF-8: save it as that")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path, help="each is one document, in UTF-8")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder"
    )
    parser.add_argument("--tokens", type=int, default=8192, help="in each sequence")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--output", type=Path, help="a new folder for the model [default: do not save it]")
    args = parser.parse_args()
    if args.tokens < 2:
        parser.error("--tokens must be at least 2")
    if args.output and args.output.exists():
        parser.error(f"{args.output} exists already")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    documents = tokenizer([read(path) for path in args.files], verbose=False)["input_ids"]
    if max(map(len, documents)) < 2:
        parser.error("no file has as many as two tokens")

    with ra.Ring() as ring:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        model = ra.parallelize(model, ring)
        model.train().activation_checkpointing_enable()
        optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
        for step, batch in enumerate(itertools.islice(packed(documents, args.tokens), args.steps), 1):
            start = time.perf_counter()
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if ring.rank == 0:
                print(f"step {step}: loss {loss.item():.4f}, {time.perf_counter() - start:.1f} s", flush=True)
        if args.output and ring.rank == 0:
            model.save_pretrained(args.output)
            tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()

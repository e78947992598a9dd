"""Does one job with a model of `transformers`: plain, or under torchrun split over the ranks.

The arguments are the job, the model, the number of tokens and a text file. It prints a
report in JSON.
"""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import ring_attention as ra
import torch
import transformers

Report = dict[str, Any]


def results(model: Any, ids: torch.Tensor) -> Report:
    with torch.inference_mode():
        loss = model(ids, labels=ids, use_cache=False).loss.item()
        options = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False}
        whole = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return {"loss": loss, "ids": whole[0, ids.shape[1] :].tolist()}


def step(model: Any, ids: torch.Tensor) -> Report:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5)
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    saved: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    def train(ids: torch.Tensor) -> None:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    # The first step makes the optimiser's state.
    train(ids[:, :64])
    saved.clear()
    start = time.perf_counter()
    train(ids)
    return {
        "seconds": time.perf_counter() - start,
        "saved_bytes": sum(saved.values()),
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10,
    }


def main() -> None:
    job, name, tokens, path = sys.argv[1:]
    auto: Any = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(name, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(Path(path).read_text(encoding="utf-8"), verbose=False).input_ids
    if len(ids) < int(tokens):
        raise SystemExit(f"{path} has only {len(ids)} tokens")

    with ra.Ring() as ring:
        if ring.world_size > 1:
            ra.parallelize(model, ring)
        run = {"results": results, "step": step}[job]
        report = run(model, torch.tensor([ids[: int(tokens)]]))
        each_rank = ring.prepare(ring.world_size)
        for field in sorted(report.keys() - {"ids", "loss"}):
            own = torch.tensor([report[field]], dtype=torch.float64)
            report[field] = each_rank.gather(own, 0).max().item()
    versions = f"transformers {transformers.__version__}, PyTorch {torch.__version__}"
    if ring.rank == 0:
        print(json.dumps(report | {"versions": versions}))


if __name__ == "__main__":
    main()

"""Does the Llama example's jobs with `transformers`, in f32 on two threads.

Its argument is the text. Each line on stdin is `[function, model, options]` in JSON,
and is answered with a report.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy

Report = dict[str, Any]


class Job:
    def __init__(self, name: str, text: str, tokens: int) -> None:
        auto: Any = transformers.AutoModelForCausalLM
        self.model, found = auto.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
        # A missing tensor would get random values, with only a warning.
        if any(found.values()):
            raise ValueError(f"{name} does not load cleanly: {found}")
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        ids = self.tokenizer(text, verbose=False).input_ids
        self.ids = torch.tensor([ids[:tokens]])

    def loss(self) -> Any:
        return self.model(self.ids, labels=self.ids, use_cache=False).loss

    def loss_in_pieces(self) -> Any:
        """As a user would who is short of memory."""
        hidden = self.model.model(self.ids, use_cache=False).last_hidden_state[0, :-1]
        pieces = zip(hidden.split(512), self.ids[0, 1:].split(512), strict=True)
        head = self.model.lm_head
        total = sum(cross_entropy(head(x), y, reduction="sum") for x, y in pieces)
        return total / len(hidden)

    def timed(self, loss: Callable[[], Any]) -> Report:
        with torch.inference_mode():
            # A warm-up, which the example does without.
            self.model(self.ids[:, :16])
            start = time.perf_counter()
            value = loss().item()
            seconds = time.perf_counter() - start
        return {"tokens": self.ids.shape[1], "loss": value, "seconds": seconds}

    def score(self) -> Report:
        return self.timed(self.loss)

    def score_in_pieces(self) -> Report:
        return self.timed(self.loss_in_pieces)

    def generate(self, new: int) -> Report:
        mask = torch.ones_like(self.ids)
        whole = self.model.generate(
            self.ids, attention_mask=mask, do_sample=False, max_new_tokens=new
        )
        ids = whole[0, self.ids.shape[1] :].tolist()
        return {"ids": ids, "text": self.tokenizer.decode(ids)}

    def finetune(self, steps: int, rate: float) -> Report:
        # The epsilon is Burn's default.
        optimiser = torch.optim.Adam(self.model.parameters(), lr=rate, eps=1e-5)
        losses = []
        for _ in range(steps):
            optimiser.zero_grad()
            loss = self.loss()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        return {"losses": losses}


def main() -> None:
    torch.set_num_threads(2)
    text = Path(sys.argv[1]).read_text(encoding="utf-8")
    versions = f"transformers {transformers.__version__}, PyTorch {torch.__version__}"
    for line in sys.stdin:
        function, model, options = json.loads(line)
        job = Job(model, text, options.pop("tokens"))
        report = getattr(job, function)(**options)
        print(json.dumps(report | {"versions": versions}), flush=True)


if __name__ == "__main__":
    main()

"""Two replicas of two ranks, under DDP, FSDP2 and the Trainer, against one process."""

import contextlib
import os

import pytest
import tiny
import torch
import torch.distributed as dist
from ranks import on_processes
from tiny import assert_near
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ring_attention as ra

STEPS, MICRO_BATCHES = 5, 2


def train(model, rows, without_sync=contextlib.nullcontext):
    """Each step's loss. SGD, unlike Adam, shows a gradient of the wrong scale."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.3), []
    for step in range(STEPS):
        for micro in range(MICRO_BATCHES):
            ids = tiny.tokens(seed=step * MICRO_BATCHES + micro, size=4)[rows]
            with without_sync() if micro == 0 else contextlib.nullcontext():
                loss = model(input_ids=ids, labels=ids).loss
                (loss / MICRO_BATCHES).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


class Counted:
    """A rank that notes what it reduces."""

    def __init__(self, rank):
        self.inner, self.reduced = rank, set()

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def all_reduce(self, intent, *arguments):
        self.reduced.add(intent)
        self.inner.all_reduce(intent, *arguments)


def check_wrappers():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
    ring, replica = ra.Ring(mesh["cp"].get_group()), mesh["dp"].get_local_rank()
    want = train(tiny.model(), slice(None))

    def ddp(group):
        model = DistributedDataParallel(ra.parallelize(tiny.model(), ring), process_group=group)
        return model, model.no_sync

    def fsdp(over, reshard=True):
        model = ra.parallelize(tiny.model(), ring)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=over)

        @contextlib.contextmanager
        def without_sync():
            model.set_requires_gradient_sync(False)
            model.set_reshard_after_backward(reshard)
            yield
            model.set_requires_gradient_sync(True)
            model.set_reshard_after_backward(True)

        return model, without_sync

    for name, wrap, covers_ring in [
        ("DDP", lambda: ddp(None), True),
        ("DDP over the replicas", lambda: ddp(mesh["dp"].get_group()), False),
        ("FSDP2", lambda: fsdp(init_device_mesh("cpu", (4,))), True),
        ("FSDP2 within each ring", lambda: fsdp(mesh, reshard=False), True),
        ("FSDP2 over the replicas", lambda: fsdp(mesh["dp"], reshard=False), False),
    ]:
        ring._rank = counted = Counted(getattr(ring._rank, "inner", ring._rank))
        model, without_sync = wrap()
        got = train(model, slice(2 * replica, 2 * replica + 2), without_sync)
        dist.all_reduce(got)
        assert_near(got / 4, want, f"{name}: the losses")
        assert ("the mean of the gradients" in counted.reduced) != covers_ring, name

    ring._rank = counted.inner
    plain, split = tiny.pair(ring)
    for module in (*split.model.layers, split):
        fully_shard(module, mesh=mesh)
    tiny.assert_generates_alike(plain, split)
    return True


def test_two_replicas_of_two_ranks_have_the_losses_of_one_process():
    assert on_processes(4, check_wrappers) == [True] * 4


def run_trainer(folder, ring_size, smoothing):
    from transformers import Trainer, TrainingArguments

    from ring_attention.trainer import RingTrainer

    rank, ranks = dist.get_rank(), dist.get_world_size()
    if ranks > 1:
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        os.environ |= {name: str(value) for name, value in variables.items()} | {"MASTER_PORT": "0"}
    model = tiny.model()
    if ring_size:
        model = ra.parallelize(model, ra.Ring(dist.new_subgroups(ring_size)[0]))
    else:
        dist.destroy_process_group()
    rows = tiny.tokens(size=40)
    data = [
        {"input_ids": ids, "labels": ids.where(torch.arange(len(ids)) > ids[0] % 9, -100)} for ids in rows
    ]
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=4 * (ring_size or 1) // ranks,
        per_device_eval_batch_size=1,
        gradient_accumulation_steps=MICRO_BATCHES,
        label_smoothing_factor=smoothing,
        optim="sgd",
        learning_rate=0.3,
        max_grad_norm=0,
        logging_steps=1,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = (RingTrainer if ring_size else Trainer)(model, arguments, train_dataset=data)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, trainer.predict(data[:7]).predictions.tolist()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_trainer_has_the_losses_and_predictions_of_one_process(tmp_path, smoothing):
    [want] = on_processes(1, run_trainer, str(tmp_path), None, smoothing)
    assert len(want[0]) == STEPS
    for got in on_processes(4, run_trainer, str(tmp_path), 2, smoothing):
        for ours, theirs, what in zip(got, want, ("the losses", "the logits"), strict=True):
            assert_near(torch.tensor(ours), torch.tensor(theirs), what)

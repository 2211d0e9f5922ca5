"""One rank of a small DLRM: embedding tables sharded by table, dense layers under DDP, generated data.

A step has a recommender's traffic: all-to-alls of bag lengths and of ragged indices, one of pooled
embeddings and its reverse, then an all-reduce of dense gradients. Data and weights depend only on seeds,
so any number of ranks computes the same model. recommender.py starts the ranks.
"""

import argparse
import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

# Rows and the longest bag of each table. As in real models, one table takes most of the indices.
TABLES = [(50, 1), (2000, 20), (100, 2), (500, 1), (20, 3), (1000, 1), (200, 5), (10, 1)]
DENSE_FEATURES = 13
DIMENSION = 32
GLOBAL_BATCH = 1680  # a multiple of every number of ranks from 1 to 8
LEARNING_RATE = 0.2
EMBEDDING_LEARNING_RATE = 100.0  # a row sees only a small share of each batch


@dataclasses.dataclass
class Batch:
    dense: Tensor
    bags: Tensor  # [table, sample, slot], with -1 in the unused slots
    clicks: Tensor


def generate(step: int, rank: int, ranks: int, device: torch.device) -> Batch:
    """This rank's share of a batch. Clicks depend mostly on the sparse features, so the tables must learn."""
    random = torch.Generator().manual_seed(step)
    slots = torch.arange(max(longest for _, longest in TABLES))
    dense = torch.randn(GLOBAL_BATCH, DENSE_FEATURES, generator=random)
    appeal, bags = dense[:, 0] / 2, []
    for rows, longest in TABLES:
        indices = torch.randint(rows, (GLOBAL_BATCH, len(slots)), generator=random)
        used = slots < torch.randint(1, longest + 1, (GLOBAL_BATCH, 1), generator=random)
        appeal = appeal + (indices.float().sin() * used).sum(1) / longest
        bags.append(indices.where(used, -1))
    mine = slice(rank * GLOBAL_BATCH // ranks, (rank + 1) * GLOBAL_BATCH // ranks)
    clicks = (appeal > 0).float()
    return Batch(dense[mine].to(device), torch.stack(bags)[:, mine].to(device), clicks[mine].to(device))


def exchange(outgoing: Tensor, send_counts: list[int], receive_counts: list[int]) -> Tensor:
    incoming = outgoing.new_empty(sum(receive_counts), *outgoing.shape[1:])
    dist.all_to_all_single(incoming, outgoing.contiguous(), receive_counts, send_counts)
    return incoming


class ExchangeEmbeddings(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pooled: Tensor, send_counts: list[int], receive_counts: list[int]) -> Tensor:
        ctx.way_back = receive_counts, send_counts
        return exchange(pooled, send_counts, receive_counts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # Each rank's loss is the mean of its share, so gradients are averaged, as DDP's are.
        return exchange(gradient, *ctx.way_back) / dist.get_world_size(), None, None


class ShardedTables(nn.Module):
    def __init__(self, rank: int, ranks: int) -> None:
        super().__init__()
        bounds = [r * len(TABLES) // ranks for r in range(ranks + 1)]
        self.tables_of_rank = [bounds[r + 1] - bounds[r] for r in range(ranks)]
        self.tables = nn.ModuleList()
        for table in range(bounds[rank], bounds[rank + 1]):
            random = torch.Generator().manual_seed(table)
            weights = torch.randn(TABLES[table][0], DIMENSION, generator=random) / DIMENSION
            self.tables.append(nn.EmbeddingBag.from_pretrained(weights, freeze=False, mode="sum"))

    def forward(self, bags: Tensor) -> Tensor:
        """Takes [table, own sample, slot] and returns [table, own sample, DIMENSION]."""
        ranks, owned = len(self.tables_of_rank), len(self.tables)
        own_lengths = (bags >= 0).sum(2)
        lengths = exchange(own_lengths, self.tables_of_rank, [owned] * ranks).view(ranks, owned, -1)
        send_counts = [int(part.sum()) for part in own_lengths.split(self.tables_of_rank)]
        indices = exchange(bags[bags >= 0], send_counts, lengths.sum((1, 2)).tolist())
        by_rank_then_table = indices.split(lengths.sum(2).flatten().tolist())
        pooled = []
        for n, table in enumerate(self.tables):
            sizes = lengths[:, n].flatten()
            looked_up = table(torch.cat(by_rank_then_table[n::owned]), sizes.cumsum(0) - sizes)
            pooled.append(looked_up.view(ranks, -1, DIMENSION))
        outgoing = torch.stack(pooled, dim=1).flatten(0, 1)
        return ExchangeEmbeddings.apply(outgoing, [owned] * ranks, self.tables_of_rank)


class DenseLayers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        features = len(TABLES) + 1
        self.bottom = nn.Sequential(nn.Linear(DENSE_FEATURES, 64), nn.ReLU(), nn.Linear(64, DIMENSION))
        self.top = nn.Sequential(
            nn.Linear(features * (DIMENSION + features), 256), nn.ReLU(), nn.Linear(256, 1)
        )

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        features = torch.cat([self.bottom(dense)[None], embeddings]).transpose(0, 1)
        interactions = features @ features.transpose(1, 2) / DIMENSION
        return self.top(torch.cat([features.flatten(1), interactions.flatten(1)], dim=1)).squeeze(1)


def train(steps: int, device: torch.device) -> list[float]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tables = ShardedTables(rank, ranks).to(device)
    torch.manual_seed(0)
    dense = nn.parallel.DistributedDataParallel(DenseLayers().to(device))
    groups = [{"params": dense.parameters()}, {"params": tables.parameters(), "lr": EMBEDDING_LEARNING_RATE}]
    optimizer = torch.optim.SGD(groups, lr=LEARNING_RATE)
    losses = []
    for step in range(steps):
        batch = generate(step, rank, ranks, device)
        logits = dense(batch.dense, tables(batch.bags))
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.clicks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total = loss.detach().clone()
        dist.all_reduce(total)
        losses.append(total.item() / ranks)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["nccl", "gloo"], required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--folder", type=Path, help="for the rendezvous and losses.json; not under torchrun")
    parser.add_argument("--rank", type=int, default=os.environ.get("RANK", "0"))
    parser.add_argument("--ranks", type=int, default=os.environ.get("WORLD_SIZE", "1"))
    args = parser.parse_args()
    device = torch.device("cpu")
    if args.backend == "nccl":
        device = torch.device("cuda", args.rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    store = dist.FileStore(str(args.folder / "rendezvous"), args.ranks) if args.folder else None
    dist.init_process_group(args.backend, store=store, rank=args.rank, world_size=args.ranks)
    losses = train(args.steps, device)
    if args.rank == 0 and args.folder:
        (args.folder / "losses.json").write_text(json.dumps(losses))
    elif args.rank == 0:
        print(f"The loss went from {losses[0]:.4f} to {losses[-1]:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

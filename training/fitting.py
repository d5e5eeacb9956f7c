"""The optimisation loop that every stage shares."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

EMA_DECAY = 0.99
WEIGHT_DECAY = 0.02
MOMENTUM = 0.95


class BatchedMuon:
    """`torch.optim.Muon` with "match_rms_adamw", for convolutions too, batched by shape of weight.

    These matrices are so small that a loop over them would cost a GPU more than the model does.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        groups = defaultdict(list)
        for weight in weights:
            groups[weight.shape].append(weight)
        self.groups = [(group, group[0].new_zeros(len(group), *shape)) for shape, group in groups.items()]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for weights, momentum in self.groups:
            gradient = torch.stack([torch.zeros_like(w) if w.grad is None else w.grad for w in weights])
            momentum.lerp_(gradient, 1 - MOMENTUM)
            matrices = gradient.lerp(momentum, MOMENTUM).flatten(2)  # (weight, out, everything else)
            updates = orthogonalise(matrices).float() * (rate * 0.2 * max(matrices.shape[1:]) ** 0.5)
            for weight, update in zip(weights, updates.reshape(momentum.shape), strict=True):
                weight.mul_(1 - rate * WEIGHT_DECAY).sub_(update)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push every singular value of (B, M, N) towards 1 with five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def capture_gradients(model: nn.Module, backward: Callable[[int], Tensor]) -> Callable[[int], Tensor]:
    """Record `backward` as a CUDA graph. A replay draws fresh random numbers and overwrites gradients."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            backward(0)
    torch.cuda.synchronize()
    model.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        loss = backward(0)

    def replay(step: int) -> Tensor:
        graph.replay()
        return loss.clone()

    return replay


def fit(
    model: nn.Module, compute_loss: Callable[[int], Tensor], steps: int, rate: float, cuda_graph: bool = False
) -> None:
    """Minimise `compute_loss(step)` and leave the moving average of the weights in `model`, frozen.

    Hidden matrices use Muon, which suits short runs; embeddings, norms and thin layers use AdamW.
    With `cuda_graph`, `compute_loss` must ignore the step and do all its work on the device.
    """
    model.requires_grad_(True).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    weights = list(model.parameters())
    hidden = {
        name: weight
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and min(weight.shape[:2]) >= 16 and "embeddings" not in name
    }
    others = [weight for name, weight in model.named_parameters() if name not in hidden]
    muon = BatchedMuon(hidden.values())
    adam = torch.optim.AdamW(others, rate, (0.9, 0.99), weight_decay=0)
    averages = [weight.detach().clone() for weight in weights]
    update_averages = get_ema_multi_avg_fn(EMA_DECAY)

    def backward(step: int) -> Tensor:
        model.zero_grad()
        loss = compute_loss(step)
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        return loss.detach()

    compute_gradients = capture_gradients(model, backward) if cuda_graph else backward
    start, losses = time.monotonic(), []
    for step in range(steps):
        losses.append(compute_gradients(step))
        adam.param_groups[0]["lr"] = rate * min((step + 1) / 50, 1, (1 - step / steps) / 0.7)
        adam.step()
        muon.step(adam.param_groups[0]["lr"])
        update_averages(averages, weights, step)
        if (step + 1) % 200 == 0:
            mean = torch.stack(losses[-200:]).mean()
            print(f"step {step + 1}/{steps}  loss {mean:.5f}  {time.monotonic() - start:.0f} s", flush=True)
    model.requires_grad_(False).eval().zero_grad()
    for weight, average in zip(weights, averages, strict=True):
        weight.copy_(average)

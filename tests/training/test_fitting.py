import torch

from training.fitting import WEIGHT_DECAY, BatchedMuon


def test_batched_muon_follows_pytorch():
    torch.manual_seed(0)
    ours = [torch.randn(shape) for shape in [(16, 48), (16, 48), (48, 16), (16, 16, 3, 3)]]
    ours[-1] = ours[-1].contiguous(memory_format=torch.channels_last)
    starts = [weight.flatten(1).clone() for weight in ours]
    theirs = [start.clone() for start in starts]
    muon = BatchedMuon(ours)
    reference = torch.optim.Muon(theirs, 0.1, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for weight, twin in zip(ours, theirs, strict=True):
            weight.grad = torch.randn_like(weight)
            twin.grad = weight.grad.flatten(1).clone()
        muon.step(0.1)
        reference.step()
    for weight, twin, start in zip(ours, theirs, starts, strict=True):
        # Both iterate in bfloat16 and round in a different order.
        assert (weight.flatten(1) - twin).norm() < 0.05 * (twin - start).norm()

import torch


def relative_error(actual, expected):
    actual, expected = actual.double().cpu(), expected.double().cpu()
    assert actual.shape == expected.shape
    return (torch.linalg.vector_norm(actual - expected) / torch.linalg.vector_norm(expected)).item()

"""Comparing logits."""

import torch


def mean_kl(truth, logits):
    truth, other = (torch.as_tensor(rows).double().log_softmax(-1) for rows in (truth, logits))
    return (truth.exp() * (truth - other)).sum(-1).mean().item()

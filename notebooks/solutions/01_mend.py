import torch


def pointer(p):
    x, y, angle = p
    length = p.norm()  # Not .item(), which gives a Python number.
    # Not math.cos, which calls float(), and not torch.tensor, which copies the values alone.
    return torch.stack([x * torch.cos(angle), y * torch.sin(angle)]) / length

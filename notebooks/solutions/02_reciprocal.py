from torch.autograd import Function


class Reciprocal(Function):
    @staticmethod
    def forward(ctx, z):
        y = 1 / z
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad_y):
        (y,) = ctx.saved_tensors
        slope = -(y**2)  # The same as -1 / z**2.
        return grad_y * slope.conj()

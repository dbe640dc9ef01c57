"""Adam (Kingma and Ba, 2015), and Muon (Jordan et al., 2024) for the hidden layers.

They work on one vector of all parameters. For a small network `torch.optim` spends more time in
Python than on the arithmetic, and its first use imports torch's compiler, which takes seconds.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM, _SQUARES_DECAY, _EPSILON = 0.9, 0.999, 1e-5
_NEWTON_SCHULZ, _NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5
_ADAMS_USUAL_STEP = 0.3
"""Its root mean square, in learning rates. Muon's is scaled to it, so that one rate suits both."""


class Optimizer:
    """`matrices` are those of the parameters that follow Muon."""

    def __init__(self, parameters: list[nn.Parameter], matrices: Collection[Tensor] = ()) -> None:
        self.parameters, self._steps = parameters, 0
        sizes, device = [each.numel() for each in parameters], parameters[0].device
        self._vectors = torch.zeros(4, sum(sizes), device=device)
        self._gradients, self._means, self._squares, self._directions = (
            [part.view(each.shape) for part, each in zip(row.split(sizes), parameters, strict=True)]
            for row in self._vectors
        )
        self._matrices = [at for at, each in enumerate(parameters) if each in set(matrices)]

    def step(
        self, gradients: Sequence[Tensor], learning_rate: float, max_grad_norm: float
    ) -> Tensor:
        """Return the norm of the gradient before it was clipped."""
        gradient, mean, square, direction = self._vectors
        self._steps += 1
        with torch.no_grad():
            torch._foreach_copy_(self._gradients, [*gradients])
            norm = gradient.dot(gradient).sqrt()
            gradient *= (max_grad_norm / (norm + 1e-6)).clamp(max=1)
            mean.lerp_(gradient, 1 - _MOMENTUM)
            square.mul_(_SQUARES_DECAY).addcmul_(gradient, gradient, value=1 - _SQUARES_DECAY)
            torch.div(square, 1 - _SQUARES_DECAY**self._steps, out=direction)
            direction.sqrt_().add_(_EPSILON).mul_(1 - _MOMENTUM**self._steps)
            torch.div(mean, direction, out=direction)
            for at in self._matrices:
                ahead = self._gradients[at].lerp(self._means[at], _MOMENTUM)  # As Nesterov's.
                self._directions[at].flatten(1).copy_(_orthogonalised(ahead.flatten(1)))
            torch._foreach_add_([*self.parameters], self._directions, alpha=-learning_rate)
        return norm

    def state_dict(self) -> dict[str, Any]:
        """The state in the form of `torch.optim.Adam`, which earlier runs hold."""
        step, moments = torch.tensor(self._steps), zip(self._means, self._squares, strict=True)
        own = [{"step": step, "exp_avg": m.clone(), "exp_avg_sq": s.clone()} for m, s in moments]
        return {"state": dict(enumerate(own))}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for at, own in saved["state"].items():
            self._means[at].copy_(own["exp_avg"])
            self._squares[at].copy_(own["exp_avg_sq"])
            self._steps = max(self._steps, int(own["step"]))


def descend(
    loss: Tensor, optimizers: list[Optimizer], learning_rate: float, max_grad_norm: float
) -> Tensor:
    """One gradient step. Each optimizer clips its own gradient. Return the sum of their norms."""
    parameters = [each for optimizer in optimizers for each in optimizer.parameters]
    gradients = iter(torch.autograd.grad(loss, parameters, materialize_grads=True))
    norms = [
        optimizer.step(
            [next(gradients) for _ in optimizer.parameters], learning_rate, max_grad_norm
        )
        for optimizer in optimizers
    ]
    return sum(norms[1:], norms[0])


def _orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with all its singular values brought near one size.

    The iteration runs on the smaller Gram matrix.
    """
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    a, b, c = _NEWTON_SCHULZ
    gram, product = matrix @ matrix.T, None
    for left in reversed(range(_NEWTON_SCHULZ_STEPS)):
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal().add_(a)
        product = factor if product is None else factor @ product
        if left:
            gram = factor @ gram @ factor
    assert product is not None
    return product.mul_(_ADAMS_USUAL_STEP * matrix.shape[1] ** 0.5) @ matrix

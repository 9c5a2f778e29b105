"""What a training step costs besides its gradient, and whether compiling that part would gain."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

import cnf
from cnf.training.optimizers import Adam, Optimizer, Soap
from cnf.training.trainer import clip

REPEATS = 400


def milliseconds(work: Callable[[], object], repeats: int = REPEATS) -> float:
    began = time.process_time()
    for _ in range(repeats):
        work()
    return 1e3 * (time.process_time() - began) / repeats


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    weights = [weight.detach() for weight in cnf.MLP(11, (128, 128)).parameters()]
    averages, means, squares = ([torch.zeros_like(w) for w in weights] for _ in range(3))
    batches = [[torch.randn_like(weight) for weight in weights] for _ in range(20)]

    def eager(optimizer: Optimizer) -> None:
        gradients = batches[optimizer.steps % len(batches)]
        clip(torch.zeros(()), gradients)
        optimizer.step(gradients, 1e-3)
        torch._foreach_lerp_(averages, weights, 0.01)

    @torch.compile(fullgraph=True)
    def whole(gradients: list[Tensor], rate: Tensor) -> Tensor:
        norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
        for gradient, weight, mean, square, average in zip(
            gradients, weights, means, squares, averages, strict=True
        ):
            clipped = gradient * (10 / norm).clamp(max=1)
            mean.lerp_(clipped, 0.1)
            square.lerp_(clipped.square(), 0.001)
            weight.sub_(rate * mean / (square.sqrt() + 1e-8))
            average.lerp_(weight, 0.01)
        return norm

    def compiled() -> float:
        return float(whole(batches[0], torch.tensor(1e-3)))

    adam, soap = Adam(weights), Soap(weights)
    print(f"Adam: {milliseconds(lambda: eager(adam)):.2f} ms")
    print(f"SOAP: {milliseconds(lambda: eager(soap)):.2f} ms")
    began = time.monotonic()
    compiled()
    seconds = time.monotonic() - began
    print(f"Adam, compiled: {milliseconds(compiled):.2f} ms, after {seconds:.0f} s of compiling")


if __name__ == "__main__":
    main()

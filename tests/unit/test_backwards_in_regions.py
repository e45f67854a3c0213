"""Custom backwards inside a compiled region, against their forwards."""

from tests import support
from tests.compiling import needs_the_compiler

pytestmark = needs_the_compiler

# Compiling is slow, so the healthy twins are in the same region. They come first, and so would be accused first.
FUNCTIONS = """
    import os, torch

    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x.sigmoid()

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))

    class WrongSwish(Swish):
        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            return gradient * x.sigmoid() * (1 + x * (1 + x.sigmoid()))  # formula

    class Spike(Swish):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x > 0).float()

        @staticmethod
        def backward(ctx, gradient):
            return gradient / (1 + ctx.saved_tensors[0].abs()) ** 2

    def cube_with(factor):
        @torch.library.custom_op(f"mine::cube{factor}", mutates_args=())
        def cube(x: torch.Tensor) -> torch.Tensor:
            return x**3

        cube.register_fake(torch.empty_like)
        cube.register_autograd(
            lambda ctx, gradient: gradient * factor * ctx.saved_tensors[0] ** 2,
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        )
        return cube

    cube, wrong_cube = cube_with(3), cube_with(2)

    @torch.compile
    def model(x):
        total = Swish.apply(x) + cube(x) + Spike.apply(x)
        total = total + WrongSwish.apply(x)
        return total + wrong_cube(x)  # factor

    if __name__ == "__main__":
        torch.manual_seed(0)
        for _ in range(2):
            x, gradient = torch.randn(2, 4, 8).to(os.environ["DEV"])
            model(x.clone().requires_grad_()).backward(gradient.clone())
"""


def test_only_a_backward_that_is_wrong_by_accident_is_a_finding(tmp_path):
    check_functions(tmp_path, "cpu")


def check_functions(folder, device):
    program = support.script(folder, FUNCTIONS)
    report = support.bisect(support.record(folder, program, device=device)[0], "--import", program, device=device)
    found = [(one["line"], one["evidence"]["stage"], one["evidence"]["pattern"]) for one in report["findings"]]
    assert found == [
        (support.line_of(program, "formula"), "backward", None),
        (support.line_of(program, "factor"), "backward", "factor"),
    ]
    (note,) = (note for note in report["notes"] if "custom backward" in note)
    assert "surrogate" in note

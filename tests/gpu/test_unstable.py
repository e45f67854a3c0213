"""One element that was wrong in the run is too little to show in a large result's sums, but it changes the hash."""

import pytest

from tests import support

PROGRAM = """
    import os, torch
    from torch.nn import functional

    def spoiled(keys, *args, **kwargs):
        result = original.call_boxed(keys, *args, **kwargs)
        (result[0] if isinstance(result, tuple | list) else result)[1234, 567] += 0.25
        return result

    if op := os.environ["SPOILED"]:
        original, library = torch.library.get_kernel(f"aten::{op}", "CUDA"), torch.library.Library("aten", "IMPL")
        library.impl(op, spoiled, "CUDA", with_keyset=True)
    torch.backends.cudnn.benchmark = True
    x = functional.gelu(torch.randn(4096, 2048, device="cuda", dtype=torch.float16))
    x = functional.layer_norm(x @ x[:2048] / 64, [2048])
    x, _ = torch._foreach_abs([x, x[:5]])
    functional.conv2d(x.view(8, 16, 256, 256), x.flatten()[:2304].view(16, 16, 3, 3) / 64)
"""


@pytest.mark.parametrize(
    ("op", "verdict"),
    [
        ("", "clean"),
        ("gelu", "found"),
        ("_foreach_abs", "found"),
        ("mm", "inconclusive"),
        ("native_layer_norm", "inconclusive"),
    ],
)
def test_one_element_that_was_wrong_only_in_the_run(tmp_path, op, verdict):
    trace, done = support.record(tmp_path, support.script(tmp_path, PROGRAM), device="cuda", env={"SPOILED": op})
    assert done.returncode == 0, done.stderr
    report = support.bisect(trace, device="cuda")
    assert report["verdict"] == verdict, report
    blamed = [finding["message"] for finding in report["findings"]] or report["notes"]
    assert not op or any(text.startswith(f"aten.{op} ") for text in blamed), report

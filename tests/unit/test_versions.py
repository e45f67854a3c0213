"""What differs between releases of torch, Python and the dependencies. `make matrix` runs it on several."""

import ast
import re
import tomllib

import pytest
import torch

import dispatchdbg
from dispatchdbg import torch_compat
from dispatchdbg.devices.cuda import driver, kernel, nvrtc, ratio
from dispatchdbg.ops import flags
from dispatchdbg.record.hooks import table
from dispatchdbg.replay.repro import settings
from tests import support

PACKAGE = support.ROOT / "dispatchdbg"
ADAPTERS = (PACKAGE / "torch_compat.py", PACKAGE / "compiler_compat.py", PACKAGE / "record" / "hooks" / "table.py")


def private_torch_names(source):
    """Those that are imported from torch, or reached from what is. Text is not code, and ops are public."""
    nodes, origins = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            origins |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            origins |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    names = set(origins.values())
    for node in nodes:
        if isinstance(node, ast.Attribute):
            names.add(ast.unparse(node))
        elif isinstance(node, ast.Call) and (found := re.match(r"getattr\(([\w.]+), '(\w+)'", ast.unparse(node))):
            names.add(".".join(found.groups()))
    full = (origins.get(head, head) + dot + rest for head, dot, rest in (name.partition(".") for name in names))
    return sorted(name for name in full if re.fullmatch(r"torch(?!\.ops\.)(\.\w+)*\._[^\W_]\w*(\.\w+)*", name))


def test_only_the_adapters_use_private_names_of_torch():
    sources = (path for path in PACKAGE.rglob("*.py") if path not in ADAPTERS)
    assert {str(path): names for path in sources if (names := private_torch_names(path.read_text()))} == {}


@pytest.mark.parametrize(
    ("source", "is_private"),
    [
        ("torch.cuda._sleep(1)", True),
        ("import torch._dynamo", True),
        ("from torch._C import DispatchKey", True),
        ("from torch import cuda as gpu; gpu._sleep(1)", True),
        ("getattr(torch, '_C')", True),
        ("torch.__version__, torch.ops.aten._to_copy, 'torch._neg_view'", False),
    ],
)
def test_what_counts_as_a_private_name(source, is_private):
    assert bool(private_torch_names(source)) == is_private


def test_the_oldest_requirements_are_the_declared_bounds():
    declared = tomllib.loads((support.ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = re.findall(r"(?m)^(\w+)==(.*?)(?:\.0)*$", (support.ROOT / "requirements-oldest.txt").read_text())
    assert sorted(declared) == sorted(["torch", *map(">=".join, pins)])


def test_this_torch_has_each_hooked_function():
    assert list(table.missing_functions()) == []


def test_a_program_imports_torch_itself_and_its_fault_is_found(tmp_path):
    """Under conda, that import fails if pyarrow has loaded the system's libstdc++."""
    program = support.script(tmp_path, "import sys\nassert 'torch' not in sys.modules\nimport torch\ntorch.ones(2) + 1")
    _, done = support.record(tmp_path, program)
    assert done.returncode == 0, done.stderr
    support.assert_fault_is_found(tmp_path, support.PROGRAMS / "wrong_gradient.py", "cpu")


def test_a_function_is_compiled_once_or_the_report_says_that_it_ran_eager(path):
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    def double(x):
        return x * 2

    with dispatchdbg.trace(path):
        double(double(torch.ones(2)))
    said = [note for note in dispatchdbg.bisect(path, replay=False).notes if "torch.compile ran eager" in note]
    assert (len(graphs), len(said)) == ((1, 0) if torch_compat.COMPILES_UNDER_A_MODE else (0, 1))
    double(torch.ones(2))
    had_a_mode = dispatchdbg.load(path).info.environment["recorder"] == "python"
    assert len(graphs) == 1 + (torch_compat.GUARDS_SEE_MODES and had_a_mode)


def test_an_eager_program_gets_no_warning(path):
    with dispatchdbg.trace(path):
        weight = torch.ones(2, requires_grad=True)
        weight.sum().backward()
        torch.optim.SGD([weight]).step()  # it imports dynamo, and turns it off
    assert dispatchdbg.load(path).info.notes == []


@pytest.mark.parametrize(
    ("device", "name", "value"),
    [
        ("cuda", "matmul_precision", "tf32"),
        ("cuda", "conv_precision", "none"),
        ("cpu", "mkldnn_matmul_precision", "bf16"),
    ],
)
def test_a_precision_is_set_by_a_replay_and_by_a_script(device, name, value):
    usual = flags.current(device)
    for assign in (lambda: flags.apply({name: value}), lambda: exec(settings._LINES[name].format(repr(value)))):
        try:
            assign()
            assert flags.current(device)[name] == value != usual[name]
        finally:
            flags.apply(usual)
        assert flags.current(device) == usual


@pytest.mark.skipif(not torch.version.cuda, reason="only a CUDA build brings NVRTC")
def test_the_kernels_compile_with_no_gpu():
    for module in (kernel, ratio):
        assert nvrtc.compile_image(module.source(), 9, 0).startswith(b"\x7fELF")
    with pytest.raises(driver.DriverError, match=r"NVRTC: .*error"):
        nvrtc.compile_image("nonsense", 9, 0)

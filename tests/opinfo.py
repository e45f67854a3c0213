"""torch's OpInfo samples, run forward and backward."""

import gc
import itertools
import random
import warnings
from functools import cache

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# Their results are uninitialized memory, or they launch kernels outside the dispatcher.
UNDEFINED = ("empty", "new_empty", "resize_", "resize_as_", "jiterator")


def _seed_torch(seed):
    """torch.manual_seed formats the whole stack for each kind of device that is not in use, and each sample seeds."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(seed)


def _seed_all(seed):
    _seed_torch(seed)
    random.seed(seed)
    np.random.seed(seed)


@cache
def database():
    # Importing torch's test code freezes torch.backends and changes other global state.
    backends = vars(getattr(torch.backends, "m", torch.backends))  # newer releases wrap the module
    frozen = backends["__allow_nonbracketed_mutation_flag"]
    from torch.testing._internal.common_methods_invocations import op_db

    backends["__allow_nonbracketed_mutation_flag"] = frozen
    from torch.testing._internal import common_utils
    from torch.testing._internal.opinfo import core

    # It inspects the whole stack for each op, to find a test case of torch's.
    core.extract_test_fn = common_utils.extract_test_fn = lambda: None
    common_utils.set_rng_seed = _seed_all
    gc.freeze()  # or every later collection walks these millions of objects
    return [info for info in op_db if not info.name.startswith(UNDEFINED)]


def samples(device, dtype, *, share=1.0, each=None, part=(0, 1), only=None):
    """(name, function) for a seeded share of the ops. A function runs one sample on fresh copies of its inputs."""
    chooser = random.Random(f"{device} {dtype}")
    for info in database()[part[0] :: part[1]]:
        if dtype not in info.supported_dtypes(device) or chooser.random() >= share or (only and info.name not in only):
            continue
        backward = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
        with warnings.catch_warnings(action="ignore"):
            found = list(itertools.islice(info.sample_inputs(device, dtype, requires_grad=backward), each and 200))
        for sample in chooser.sample(found, min(each or len(found), len(found))):
            yield f"{info.name} {info.variant_test_name}".strip(), _runner(info, sample)


def _runner(info, sample):
    def copy(tensor):
        if tensor.layout != torch.strided:
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        fresh = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage().clone())
        fresh = fresh.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return (fresh.conj() if tensor.is_conj() else fresh).requires_grad_(tensor.requires_grad)

    def run(change=lambda first: first):
        first, args, kwargs = tree_map_only(torch.Tensor, copy, (sample.input, sample.args, sample.kwargs))
        _seed_torch(0)
        with warnings.catch_warnings(action="ignore"):
            results = tree_leaves(info(change(first), *args, **kwargs))
            leaves = [
                leaf for leaf in tree_leaves((first, args, kwargs)) if torch.is_tensor(leaf) and leaf.requires_grad
            ]
            roots = [
                root
                for root in results
                if torch.is_tensor(root) and root.requires_grad and root.layout == torch.strided and not root.is_nested
            ]
            if not (leaves and roots):
                return results
            try:
                upstream = [torch.randn_like(root) for root in roots]
                return [*results, *torch.autograd.grad(roots, leaves, upstream, allow_unused=True)]
            except RuntimeError as error:  # some samples have no derivative, and that too must not change
                return [*results, str(error)]

    return run

"""A third of a short torch process goes on searching torch's own objects for garbage, and the tests start hundreds.

What a program makes after it has imported torch and dynamo is collected as usual.
"""

import gc
import os
import sys


def _is_loading(name):
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False)


def _freeze_while_torch_loads(phase, _):
    if phase == "stop" and (_is_loading("torch") or _is_loading("torch._dynamo")):
        gc.freeze()


gc.callbacks.append(_freeze_while_torch_loads)

# pandas is no dependency, but where it is installed pyarrow loads it, which takes a tenth of a short recording.
if os.environ.get("WITHOUT_PANDAS"):
    from dispatchdbg.model.children import keep_pandas_out

    keep_pandas_out()

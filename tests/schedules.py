"""Traces of made-up GPU schedules, so that the race analysis meets far more of them than a GPU could record."""

import json
import math

import dispatchdbg
from dispatchdbg.model.run import RunInfo
from tests import crafting

GPU, SECOND = "cuda:0", "cuda:1"


class Schedule:
    def __init__(self, gpus=(GPU,), **facts):
        self.rows, self.storages = [], 0
        self.info = RunInfo("0", "ended", devices={name: {"waits": True, "marks": True} for name in gpus}, **facts)

    def tensor(self, shape=(4, 4), device=GPU, address=None):
        self.storages += 1
        stride = [math.prod(shape[at + 1 :]) for at in range(len(shape))]
        layout = {"dtype": "float32", "itemsize": 4, "shape": list(shape), "stride": stride, "offset": 0, "traits": ""}
        place = {"address": address or self.storages << 24, "nbytes": 4 * math.prod(shape), "storage": self.storages}
        return {**layout, **place, "device": device}

    def _add(self, kind, op, stream, inputs=(), outputs=(), line=None, detail=None, **columns):
        index = len(self.rows)
        row = {"index": index, "kind": kind, "op": op, "stream": stream, "device": "cpu" if stream is None else GPU}
        row |= {"file": "job.py", "line": line or index + 1, "step": 0, "segment": 0, "status": "returned"}
        row |= {"inputs": list(inputs), "outputs": list(outputs), "detail": json.dumps(detail) if detail else None}
        self.rows.append({"phase": "forward", **row, **columns})
        return index

    def op(self, stream, read=None, write=None, make=None, op="aten.work.default", role="compute", **columns):
        named = (("self", "write", write), ("src" if write else "self", "read", read))
        inputs = [{**tensor, "name": name, "access": access} for name, access, tensor in named if tensor]
        outputs = [{**make, "name": "0", "access": "write" if role == "compute" else "none"}] if make else []
        return self._add("op", op, stream, inputs, outputs, role=role, **columns)

    def copy(self, stream, source, target, pinned=True, **columns):
        way = "host_to_device" if source["device"] == "cpu" else "device_to_host"
        columns |= {"non_blocking": True, "direction": way, "pinned": pinned}
        return self.op(stream, source, target, op="aten.copy_.default", **columns)

    def copy_across(self, source, source_stream, target, target_stream, waits_for=None, **columns):
        """From one GPU to another, with the two waits that torch makes inside."""
        detail = {"other_streams": {source["device"]: source_stream}} | ({"waits_for": waits_for} if waits_for else {})
        columns |= {"device": target["device"], "direction": "device_to_device", "detail": detail}
        index = self.op(target_stream, source, target, op="aten.copy_.default", **columns)
        for tensor, stream in ((source, source_stream), (target, target_stream)):
            self.sync("event.wait", stream, tensor["device"], within=index)
        return index

    def record_stream(self, tensor, stream):
        inputs, args = [{**tensor, "name": "self", "access": "none"}], json.dumps({"s": {"stream": stream}})
        return self._add("op", "aten.record_stream.default", 0, inputs, role="view", args=args)

    def sync(self, what, stream=None, device=GPU, **detail):
        return self._add("sync", what, stream, detail=detail, device=device)

    def wait_stream(self, waiter, other):
        event = self.sync("event.record", other, event=len(self.rows))
        self.sync("event.wait", waiter, event=event)

    def launch(self, stream, tensor):
        return self._add("launch", "triton.work", stream, [{**tensor, "name": "x", "access": "update"}], role="opaque")

    def changed(self, tensor):
        """Host memory hashes differently than when it was last read."""
        whole = {**view(tensor, [tensor["nbytes"]], [1], 0), "dtype": "uint8", "itemsize": 1}
        detail = {"source": "shared", "start": 0, "stop": tensor["nbytes"], "changed": True}
        return self._add("value", None, None, [{**whole, "name": "storage", "access": "none"}], detail=detail)

    def tool_wait(self, reason="for room for values"):
        return self._add("wait", None, None, detail={"reason": reason}, device=GPU)

    def write(self, path):
        self.info.rows = len(self.rows)
        return crafting.write(path, self.info.to_json(), self.rows)

    def report(self, path):
        return dispatchdbg.bisect(self.write(path), replay=False)


def view(tensor, shape, stride, offset):
    return {**tensor, "shape": list(shape), "stride": list(stride), "offset": offset}

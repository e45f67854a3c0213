"""The columns of the two Arrow files. A change here is a change of format: see `model.version`."""

import pyarrow as pa

from dispatchdbg.model.digest import Digest

# Offsets would be most of a file. zstd packs 64-bit ones into half the room of 32-bit ones, and a word has none.
TEXT = pa.large_string()
WORD = pa.dictionary(pa.int32(), pa.string())  # one dictionary for each such field, for the whole file

# The hash is signed because pandas turns a nullable uint64 into a float.
DIGEST = pa.struct(
    [(name, pa.int64() if kind is int else pa.float64()) for name, kind in Digest.__annotations__.items()]
)

# What stays the same each time an op is called the same way.
TENSOR_LAYOUT = pa.struct(
    [
        ("name", WORD),  # the argument, or the position among the results
        ("access", WORD),  # events.Access
        ("dtype", WORD),
        ("itemsize", pa.int8()),
        ("device", WORD),
        ("shape", pa.large_list(pa.int64())),
        ("stride", pa.large_list(pa.int64())),  # in elements
        ("offset", pa.int64()),  # in elements
        ("traits", WORD),
    ]
)
STORAGE_FIELDS = [
    ("storage", pa.int64()),  # never reused within a run
    ("address", pa.int64()),  # of the storage's first byte
    ("nbytes", pa.int64()),  # of the whole storage
]
INPUT = pa.struct([*TENSOR_LAYOUT, *STORAGE_FIELDS])
OUTPUT = pa.struct([*INPUT, ("digest", DIGEST)])
FRAME = pa.struct([("file", WORD), ("line", pa.int32()), ("function", WORD), ("library", pa.bool_())])

EVENTS = pa.schema(
    [
        ("index", pa.int64()),  # counts events of every kind, in the order the host began them
        ("kind", TEXT),  # events.Kind
        ("op", TEXT),  # aten.add.Tensor
        ("role", TEXT),  # events.Role
        ("device", TEXT),  # where the work ran; for a copy, the accelerator's end
        ("stream", pa.int64()),  # the driver's handle; 0 is each device's default stream
        ("thread", TEXT),
        ("non_blocking", pa.bool_()),  # copies only
        ("direction", TEXT),  # copies only: host_to_device, device_to_host, device_to_device, host_to_host
        ("pinned", pa.bool_()),  # copies to or from a device only: whether the host's end is pinned
        ("file", TEXT),  # the innermost frame outside torch; a backward op has its forward line
        ("line", pa.int32()),
        ("stack", pa.large_list(FRAME)),  # innermost first
        ("module", TEXT),  # as in named_modules(); a root goes by its class
        ("phase", TEXT),  # events.Phase
        ("forward", pa.int64()),  # backward ops only: the index of the forward op
        ("step", pa.int64()),  # optimizer steps finished so far
        ("segment", pa.int32()),  # each segment replays on its own
        ("args", TEXT),  # JSON by argument name; {"tensor": n} is inputs[n]
        ("flags", TEXT),  # JSON: grad mode and the settings that change this op's arithmetic
        ("inputs", pa.large_list(INPUT)),
        ("outputs", pa.large_list(OUTPUT)),  # mutated arguments, then results
        ("status", TEXT),  # events.Status
        ("progress", TEXT),  # events.Progress, where the device took marks
        ("divergence", pa.float64()),  # shadow only: worst error over what rounding allows
        ("detail", TEXT),  # JSON: an error, a scalar result, or the why of a value or a wait
    ]
)

VALUES = pa.schema(
    [
        ("index", pa.int64()),  # of the value event
        ("offset", pa.int64()),  # of this piece within the value
        ("data", pa.large_binary()),
    ]
)

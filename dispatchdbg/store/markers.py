"""The marker buffer: host memory in which a device writes its progress marks and digests.

It outlives the CUDA context, and as a file in shared memory it outlives the process. It has two rings:

- marks: for event i, the two 32-bit words of slot i % MARK_SLOTS become i + 1 when it begins and when it ends;
- digests: slot t % DIGEST_SLOTS gets a `model.digest.RECORD` and then, last, the ticket t + 1.
"""

import numpy as np
import numpy.typing as npt

from dispatchdbg.model.digest import RECORD

MARK_SLOTS = 1 << 17
MARK_BYTES = 8
DIGEST_SLOTS = 1 << 15
DIGEST_SLOT = np.dtype([("record", f"V{RECORD.size}"), ("ticket", "<u8")])
DIGESTS_OFFSET = MARK_SLOTS * MARK_BYTES
MARKER_BUFFER_BYTES = DIGESTS_OFFSET + DIGEST_SLOTS * DIGEST_SLOT.itemsize


def digest_slots(marker_buffer: npt.NDArray[np.uint8]) -> npt.NDArray[np.void]:
    return marker_buffer[DIGESTS_OFFSET:MARKER_BUFFER_BYTES].view(DIGEST_SLOT)


def published_digests(marker_buffer: npt.NDArray[np.uint8]) -> bytes:
    """Every record that is complete and has not been collected."""
    slots = digest_slots(marker_buffer)
    return bytes(slots["record"][slots["ticket"] != 0].tobytes())


def marks_reached(marker_buffer: npt.NDArray[np.uint8], indices: npt.NDArray[np.int64]) -> npt.NDArray[np.bool_]:
    """For each event, whether it began and whether it ended. A later event in its slot means both."""
    marks = marker_buffer[:DIGESTS_OFFSET].view("<u4").reshape(MARK_SLOTS, 2)[indices % MARK_SLOTS]
    ahead = (marks - (indices + 1).astype(np.uint32)[:, None]).view(np.int32)
    reached: npt.NDArray[np.bool_] = (ahead >= 0) & (marks != 0)
    return reached

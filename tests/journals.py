"""Feeds a recording's journal with one real training step, over and over, as if a GPU ran it at any speed."""

import json
import struct

import numpy as np

from dispatchdbg.model.digest import POSITION_BITS
from dispatchdbg.store import lifecycle, markers
from dispatchdbg.store.journal import Begin, Record, Table, drop_segment
from tests import support

GPU = "cuda:0"
STEPS = """
    import shutil, sys, torch, dispatchdbg
    from torch import nn

    layers, masked = int(sys.argv[1]), sys.argv[2] == "True"
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = nn.Sequential(nn.Embedding(99, 32), nn.TransformerEncoder(layer, layers), nn.Linear(32, 99))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    with dispatchdbg.trace("step.arrow"):
        for _ in range(4):
            tokens = torch.randint(99, (2, 16))
            mask = nn.Transformer.generate_square_subsequent_mask(16) if masked else None
            scores = model[2](model[1](model[0](tokens), mask))
            nn.functional.cross_entropy(scores.flatten(0, 1), tokens.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
        shutil.copytree("step.journal/000000", "records")
"""


def _records(folder):
    for path in sorted(folder.glob("log-*")):
        words, at = np.fromfile(path, "<i8"), 0
        while at < len(words) and words[at]:
            yield words[at] & 0xFF, words[at : (at := at + (words[at] >> 8))]


class Step:
    """The records of one step, and which of their words change from step to step."""

    def __init__(self, folder, layers=9, *, masked=False, uploads=False):
        done = support.python(support.script(folder, STEPS), layers, masked, cwd=folder)
        assert done.returncode == 0, done.stderr
        records = list(_records(folder / "records"))
        entries = (words[1:-1].tobytes() for kind, words in records if kind == Record.DEFINE)
        self.entries = [json.loads(entry.replace(b'"cpu"', b'"%b"' % GPU.encode())) for entry in entries]
        self.plans = [entry for table, entry in self.entries if table == Table.PLAN]
        begins = [words for kind, words in records if kind == Record.BEGIN]
        indices = [words[Begin.INDEX] for words in begins if words[Begin.STEP] >= 3]
        first, self.events = indices[0], len(indices)
        old = max(words[Begin.REFS : -1 : 3].max(initial=0) for words in begins if words[Begin.STEP] < 3)
        parts, kinds, digests, self.amendments = [], [], [], []
        for kind, words in records:
            if kind == Record.AMEND and (amendment := json.loads(words[1:-1].tobytes()))[0] >= first:
                self.amendments.append((amendment[0] - int(first), json.dumps(amendment[1]).encode()))
            elif kind == Record.DIGESTS and words[1] >> POSITION_BITS >= first:
                digests.append(words[1:-1])
            elif kind in (Record.BEGIN, Record.END) and words[1] >= first:
                what = np.full(len(words), " ")
                refs = slice(Begin.REFS if kind == Record.BEGIN else 3, -1, 3)
                what[1], what[refs] = "i", np.where(words[refs] > old, "s", " ")
                if kind == Record.BEGIN:
                    what[[Begin.PLAN, Begin.STEP, Begin.FORWARD]] = "p", "t", "i" if words[Begin.FORWARD] >= 0 else " "
                    words[Begin.STREAM] = 0
                    words[Begin.MARKED] = self.plans[words[Begin.PLAN]].get("role") == "compute"
                parts.append(words)
                kinds.append(what)
        self.words, what = np.concatenate(parts), np.concatenate(kinds)
        self.indices, self.storages, self.steps, self.plan_words = (np.flatnonzero(what == one) for one in "istp")
        self.bounds = np.cumsum([0, *map(len, parts)])[[*range(0, len(parts), 256), -1]]
        self.words[self.indices] -= first
        self.digests = np.stack(digests)
        self.digests[:, 0] -= first << POSITION_BITS
        self.new_storages = int(self.words[self.storages].max() - old)
        if uploads:  # the host does not wait for such a copy, so races are looked for
            copy = next(plan for plan in self.plans if plan.get("op") == "aten.embedding.default")
            copy |= {"non_blocking": True, "pinned": True, "direction": "host_to_device"}
        self.generators = [at for at, detail in self.amendments if b"generator" in detail]


class Feeder:
    """In the place of the recorder, in a session that has none."""

    def __init__(self, session, step, *, segment_bytes=16 << 20, state_bytes=0, most_segments=None, new_plans=0):
        self._session, self._step = session, step
        self._segment_bytes, self._state_bytes, self._most_segments = segment_bytes, state_bytes, most_segments
        self._new_plans, self._light = new_plans, self._session.options.light
        self._segments, self.steps, self._chance = [], 0, np.random.default_rng(0)
        self._shared = lifecycle.marker_buffer_path(self._session.run, 0)
        self._buffer = np.memmap(self._shared, np.uint8, "w+", shape=markers.MARKER_BUFFER_BYTES)
        self._marks = self._buffer[: markers.DIGESTS_OFFSET].view("<u4").reshape(-1, 2)
        self._session.journal.update_metadata(devices={GPU: {"marks": True, "waits": True}})

    @property
    def events(self):
        return self.steps * self._step.events

    def _rotate(self):
        if self._most_segments and len(self._segments) >= self._most_segments:
            drop_segment(self._segments.pop(0))
        self.segment = self._session.journal.open_segment()
        self._segments.append(self.segment.folder)
        for table, entry in self._step.entries:
            self.segment.define(table, entry)
        piece = bytes(min(self._state_bytes, 16 << 20))
        for offset in range(0, self._state_bytes, len(piece) or 1):
            self.segment.append_value(self.events, offset, piece[: self._state_bytes - offset])

    def step(self, spoil=lambda digests: None):
        if not self._segments or self.segment.log.log_bytes > self._segment_bytes:
            self._rotate()
        step, segment, first = self._step, self.segment, self.events
        words, digests = step.words.copy(), step.digests.copy()
        words[step.indices] += first
        words[step.storages] += self.steps * step.new_storages
        words[step.steps] = self.steps
        for at in step.plan_words[: self._new_plans]:
            words[at] = segment.define(Table.PLAN, step.plans[words[at]])
        for start, stop in zip(step.bounds, step.bounds[1:], strict=False):
            segment.put(words[start:stop].tobytes())
        payloads = [b"[%d,%b]" % (first + at, detail) for at, detail in step.amendments]
        segment.put(b"".join(map(_amendment, payloads)))
        if not self._light:
            for at in step.generators:
                segment.append_value(first + at, 0, bytes(16))
            digests[:, 0] += first << POSITION_BITS
            digests[:, 1] = self._chance.integers(2**63, size=len(digests))
            digests[:, 6:].view("<f8")[:] *= self._chance.uniform(0.5, 1, (len(digests), 1))  # as hard to compress
            spoil(digests)
            segment.append_digests(digests.tobytes())
        indices = np.arange(first, first + step.events)
        self._marks[indices % markers.MARK_SLOTS] = indices[:, None] + 1
        self.steps += 1

    def close(self):
        self._session.journal.save_marker_buffer(0, self._buffer.data)
        self._shared.unlink()


def with_nans(digests):
    """In every result from about the loss on."""
    digests[len(digests) // 3 :, 2] = 1


def _amendment(payload):
    payload += b" " * (-len(payload) % 8)
    head = struct.pack("<q", len(payload) // 8 + 2 << 8 | Record.AMEND)
    return head + payload + head

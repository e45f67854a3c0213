"""A run that resumes the other from a checkpoint: where it joins it, and what the checkpoint lost."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from dispatchdbg.analysis.arrays import Array, group_max
from dispatchdbg.analysis.diff import operators
from dispatchdbg.analysis.diff.columns import Run
from dispatchdbg.analysis.diff.pairs import Pairs
from dispatchdbg.analysis.diff.state import State, Value
from dispatchdbg.analysis.diff.wording import Cause, Wording
from dispatchdbg.model.findings import Finding
from dispatchdbg.model.names import Name, TensorRole

_LONGEST_BLEND = 4  # ops from a parameter to its average
_VOTERS = 16  # parameters by which the step is found
_WHAT = {
    TensorRole.PARAMETER: ("parameters", "check the keys that load_state_dict reports as missing"),
    TensorRole.BUFFER: ("buffers", "save the model's whole state_dict; a buffer with persistent=False is not in it"),
    TensorRole.STATE: ("optimizer state", "save optimizer.state_dict() too, and load it into the optimizer that steps"),
}
_ADVICE: dict[str, str] = {
    Cause.RANDOM: "save torch.get_rng_state(), and that of each GPU, in the checkpoint, and restore them last",
    Cause.ARGUMENTS: "save and restore the state of the learning-rate scheduler, and any count of steps",
    Cause.CONTROL_FLOW: "save and restore all else that a step changes, such as an average of the weights",
    Cause.DATA: "restore the position in the data too: the sampler's epoch, and the batches already taken",
}


@dataclass
class Resume:
    states: tuple[State, State]
    side: int  # of the resumed run
    step: int  # of the original, which is the resumed run's first
    windows: tuple[range, range]  # the ops of each run that answer to the other's

    @property
    def sentence(self) -> str:
        return f"{'AB'[self.side]} resumes {'BA'[self.side]} at step {self.step}"

    def advise(self, finding: Finding) -> None:
        finding.evidence["resumed"] = {"run": "ab"[self.side], "step": self.step}
        if "state" not in finding.evidence and finding.kind in _ADVICE:
            finding.help = [_ADVICE[finding.kind]]

    def first_difference(self, pairs: Pairs) -> int | None:
        """The first pair that differs on the way to an update. A running loss, for one, rightly begins anew."""
        run, ops = pairs.a, pairs.ops[0]
        optimizing = run.ops.optimizing[ops]
        # Before the first step, the original's last average may be paired with the ops that load it.
        averaging = self._averaging()[ops] & np.logical_or.accumulate(optimizing)
        updates = np.flatnonzero(pairs.differs & (optimizing | averaging))
        if not len(updates):
            return None
        first = pairs.first_difference() or 0
        needed = np.zeros(run.ops.size + 1, bool)  # the last stands for no op
        needed[ops[updates[0]]] = True
        for op in range(ops[updates[0]], ops[first], -1):
            if needed[op]:
                reads = run.reads_of(op)
                writes = run.producer[reads.start : reads.stop]
                needed[run.writes.op[writes[writes >= 0]]] = True
        return first + int((pairs.differs & needed[ops])[first:].argmax())

    def _averaging(self) -> Array:
        """For each op of A, whether it blends parameters into an older tensor of their size, as their EMA does."""
        state, run = self.states[0], self.states[0].run
        reads, writes = run.reads, run.writes
        spans = [span for name, own in state.spans.items() if name.role == TensorRole.PARAMETER for span in own]
        is_parameter = np.isin(writes.storage, [span[0] for span in spans])
        blends = run.by_name(operators.blends, bool) & ~run.ops.backward
        sizes = writes.numel[is_parameter]
        may_follow = (writes.op >= 0) & blends[writes.op] & (writes.numel > 1) & np.isin(writes.numel, sizes)
        follows = is_parameter
        for _ in range(_LONGEST_BLEND):
            reading = group_max(follows[run.producer] & (run.producer >= 0), reads.op, run.ops.size)
            follows = is_parameter | (may_follow & reading[writes.op])
        return np.isin(np.arange(run.ops.size), writes.op[follows & ~is_parameter & _is_kept(run)])

    def lost_state(self, words: Wording) -> Finding | None:
        """The first tensor that the resumed run does not have as the original left it."""
        resumed, original = self.states[self.side], self.states[1 - self.side]
        start, cut = self.windows[self.side].start, self.windows[1 - self.side].start
        lost: list[tuple[int, Name, Value, Value]] = []
        for name in resumed.spans:
            theirs, ours = original.value(name, cut), resumed.value(name, start)
            if not (theirs and ours) or original.run.writes.op[theirs.write] >= cut:
                continue
            maker = int(resumed.run.writes.op[ours.write])
            is_new = name.role == TensorRole.STATE and maker >= start and resumed.run.ops.optimizing[maker]
            if is_new or (ours.read >= 0 and _differ(resumed, ours, original, theirs)):
                lost.append((maker if is_new else int(resumed.run.reads.op[ours.read]), name, ours, theirs))
        if not lost:
            return None
        role = min(lost, key=lambda one: one[0])[1].role
        lost = [one for one in lost if one[1].role == role]
        # Its count of steps comes first, but says least.
        op, name, ours, theirs = min(lost, key=lambda one: (one[1].key == "step", one[0]))
        what, advice = _WHAT[TensorRole(role)]
        is_new = resumed.run.writes.op[ours.write] >= start
        how = "starts anew" if is_new else "differs" if ours.dtype == theirs.dtype else f"is {ours.dtype}"
        message = f"{self.sentence}, but with other {what}: {name} {how}"
        finding = words.finding(resumed.run, op, Cause.DATA, message, help=[advice])
        for state, value in sorted(((resumed, ours), (original, theirs)), key=lambda pair: pair[0].run.label):
            finding.details.append(f"{state.run.label.upper()}  {_summary(state, value)}")
        if (writer := int(original.run.writes.op[theirs.write])) >= 0:
            words.relate(finding, original.run, original.run.event(writer), "origin", "the original last wrote it here")
        if len(lost) > 1:
            keys = "".join(f" ({keys})" for keys in [", ".join(sorted({one[1].key for one in lost}))] if keys)
            finding.notes.append(f"{len(lost):,} tensors of the {what} differ{keys}")
        finding.evidence["state"] = [str(one[1]) for one in lost]
        return finding


def _is_kept(run: Run) -> Array:
    """For each write, whether ops of several steps write its storage."""
    made = run.writes.op >= 0
    storages, steps = run.writes.storage, run.ops.step[run.writes.op]
    again = np.flatnonzero(made & (run.previous >= 0))
    again = again[made[run.previous[again]] & (steps[again] != steps[run.previous[again]])]
    return np.isin(storages, storages[again])


def _differ(left: State, ours: Value, right: State, theirs: Value) -> bool:
    if ours.dtype != theirs.dtype:
        return True
    # A stored value is hashed in the order of memory, and an op's result in that of its indices.
    is_stored = left.run.writes.op[ours.write] < 0 or right.run.writes.op[theirs.write] < 0
    is_comparable = not is_stored or (ours.is_row_major and theirs.is_row_major)
    return is_comparable and None not in (ours.hash, theirs.hash) and ours.hash != theirs.hash


def _summary(state: State, value: Value) -> str:
    writes, at = state.run.writes, value.write
    if writes.op[at] < 0:
        return f"{value.dtype}, from outside the trace"
    event = state.run.event(int(writes.op[at]))
    return f"{value.dtype}  min {writes.min[at]:.7g}, max {writes.max[at]:.7g}, from {event.name} ({event.place})"


def find(states: tuple[State, State]) -> Resume | None:
    return next(filter(None, (_resuming(states, side) for side in (1, 0))), None)


def _first_update(state: State) -> int | None:
    ops = state.run.ops
    return int(ops.optimizing.argmax()) if ops.optimizing.any() else None


def _resuming(states: tuple[State, State], side: int) -> Resume | None:
    """If most parameters that one run begins with are what a step of the other gave, and not what that began with."""
    resumed, original = states[side], states[1 - side]
    if (update := _first_update(resumed)) is None or (first := _first_update(original)) is None:
        return None
    names = [name for name in resumed.spans if name.role == TensorRole.PARAMETER and name in original.spans]
    run, votes, voters = original.run, Counter[int](), 0
    trained = [name for name in names if (run.writes.op[original.writes(name)] >= first).any()]
    for name in trained[:: len(trained) // _VOTERS + 1]:
        ours, theirs = resumed.value(name, update), original.value(name, first)
        if ours and theirs and ours.hash is not None and ours.is_row_major >= theirs.is_row_major:
            rows = original.writes(name)
            ops = run.writes.op[rows[run.writes.hash[rows] == np.uint64(ours.hash)]]
            if ours.hash != theirs.hash:
                votes.update({step + 1 for step in run.ops.step[ops[ops >= first]].tolist()})
                voters += 1
    step, count = max(votes.items(), key=lambda vote: (vote[1], -vote[0]), default=(0, 0))
    if 2 * count <= voters:
        return None
    own = resumed.run
    loads = own.writes.op[np.concatenate([resumed.writes(name) for name in names])]
    starts = int(loads[loads < update].max(initial=-1)) + 1, int(np.searchsorted(run.ops.step, step))
    # Where one run trains for longer, what follows the other's last step is not its next step.
    own_first = int(own.ops.step[update])
    counts = [int(one.ops.step[one.ops.optimizing].max()) + 1 - at for one, at in ((own, own_first), (run, step))]
    stops = [
        int(np.searchsorted(one.ops.step, at + min(counts))) if counts[0] != counts[1] else one.ops.size
        for one, at in ((own, own_first), (run, step))
    ]
    windows = [range(start, max(start, stop)) for start, stop in zip(starts, stops, strict=True)]
    return Resume(states, side, step, (windows[side], windows[1 - side]))

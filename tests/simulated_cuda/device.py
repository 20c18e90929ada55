"""The device's state: its streams, the order among their work, and its generators."""

import itertools
import traceback
import warnings
import weakref
from collections import Counter
from contextlib import contextmanager

import torch

GPU = torch.device("cuda", 0)
STREAMS_IN_A_POOL = 32
HostGenerator = torch.Generator


class Stream:
    """Work is counted for each stream, and ``follows`` says how much of each one's must end before this one's next."""

    def __init__(self, device):
        self._device = device
        self.follows = Counter()
        self.freed = {}  # other streams' work on memory that this one may now hand out again

    def wait_stream(self, other):
        self.follows |= other.follows

    def wait_event(self, event):
        self.follows |= event.follows

    def synchronize(self):
        self._device.wait_for(self.follows, "synchronize")


class Event:
    def __init__(self, device):
        self._device = device
        self.follows = Counter()

    def record(self, stream=None):
        self.follows = (stream or self._device.stream).follows.copy()

    def synchronize(self):
        self._device.wait_for(self.follows, "synchronize")


class Memory:
    """What marks a storage as the device's. As in torch's allocator, it belongs to the stream that asked for it."""

    def __init__(self, stream):
        self.stream = stream
        self.writes = {}
        self.uses = {}

    def __del__(self):
        freed = self.stream.freed
        for stream, count in self.uses.items():
            freed[stream] = max(count, freed.get(stream, 0))


class Generator:
    """A handle on a state, which ``graphsafe_set_state`` exchanges."""

    device = GPU

    def __init__(self, state=None):
        self.state = state or HostGenerator().manual_seed(1)

    def manual_seed(self, seed):
        self.state.manual_seed(seed + 1)  # a GPU draws other numbers from a seed than the CPU does
        return self

    def get_state(self):
        return self.state.get_state()

    def set_state(self, state):
        self.state.set_state(state)

    def graphsafe_get_state(self):
        return Generator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state


@contextmanager
def drawing_from(state):
    """The CPU's kernels draw from ``state``, and leave the host's generator alone."""
    host = torch.default_generator.get_state()
    torch.default_generator.set_state(state.get_state())
    try:
        yield
    finally:
        state.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host)


class Device:
    """``hazards`` lists what has been reported. A test may lower ``free_bytes``."""

    warned_of_prototype = False

    def __init__(self):
        self.hazards = []
        self.free_bytes = 80 * 2**30
        self.default_stream = Stream(self)
        self.stream = self.default_stream
        self.generator = Generator()
        self.graphs = weakref.WeakSet()
        self.without_workspace = set()  # the ids of graphs
        self.capturing = None
        self.failed_captures = 0
        self.sync_debug_mode = 0
        self._pools = {}
        self._streams = [self.default_stream]
        self._finished = Counter()  # the work that the host has waited for

    def report(self, hazard):
        frames = [frame for frame in traceback.extract_stack() if "bvd_torch" in frame.filename]
        self.hazards.append(f"{hazard}, at {frames[-1].filename}:{frames[-1].lineno}" if frames else hazard)

    def pooled_stream(self, device=None, priority=0):
        if priority not in self._pools:
            streams = [Stream(self) for _ in range(STREAMS_IN_A_POOL)]
            self._streams += streams
            self._pools[priority] = itertools.cycle(streams)
        return next(self._pools[priority])

    @contextmanager
    def on_stream(self, stream):
        before = self.stream
        self.stream = stream
        try:
            yield
        finally:
            self.stream = before

    def launch(self, name, reads, writes):
        """Queue a kernel on the current stream. ``reads`` and ``writes`` hold ``Memory``."""
        if self.capturing:
            self.capturing.note(reads, writes)
            return
        # Graphs cannot be destroyed at the same instant, so this is reported only once other work follows.
        if self.without_workspace:
            self.report("a graph was destroyed while another on its stream lives")
            self.without_workspace.clear()
        stream = self.stream
        stream.follows[stream] += 1
        earlier = [work for memory in reads for work in memory.writes.items()]
        earlier += [work for memory in writes for work in memory.uses.items()]
        if not self._follows(earlier):
            self.report(f"{name} races with another stream")
        for memory in (*reads, *writes):
            memory.uses[stream] = stream.follows[stream]
        for memory in writes:
            memory.writes[stream] = stream.follows[stream]

    def allocate(self):
        stream = self.stream
        if not self.capturing:
            if not self._follows(list(stream.freed.items())):
                self.report("memory is handed out again while another stream may still use it")
            stream.freed.clear()
        return Memory(stream)

    def _follows(self, work):
        follows = self.stream.follows
        return all(count <= follows[stream] or count <= self._finished[stream] for stream, count in work)

    def wait_for(self, work, what):
        """The host waits, as it does to read a value."""
        if self.capturing:
            self.capturing.invalidated = True
            raise RuntimeError(f"operation not permitted when stream is capturing ({what})")
        self._finished |= work
        if self.sync_debug_mode == 2:
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.sync_debug_mode == 1:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)

    def synchronize(self, device=None):
        self.wait_for(Counter({stream: stream.follows[stream] for stream in self._streams}), "synchronize")

    def set_sync_debug_mode(self, mode):
        self.sync_debug_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)
        if not Device.warned_of_prototype:  # torch does so once in a process
            Device.warned_of_prototype = True
            warnings.warn("Synchronization debug mode is a prototype feature", stacklevel=2)

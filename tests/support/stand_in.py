"""A device whose copies end late, in place of CUDA. It fails a test that reuses a buffer too early."""

import ctypes
import threading

import torch


class LateTransfer:
    """It holds only the buffer's address, as a DMA engine does, and looks at the bytes again when it ends."""

    def __init__(self, link, buffer):
        self._link, self._address, self._size = link, buffer.data_ptr(), len(buffer)
        self._bytes, self._polls, self.ended = ctypes.string_at(self._address, self._size), 0, False

    def receive(self):
        return torch.frombuffer(bytearray(self._bytes), dtype=torch.uint8)

    def has_ended(self):
        self._polls += 1
        if self._polls > self._link.lag:
            self.wait()
        return self.ended

    def is_intact(self):
        is_pinned = self._link.pinned.get(self._address, 0) >= self._size
        return is_pinned and ctypes.string_at(self._address, self._size) == self._bytes

    def wait(self):
        assert self.ended or self.is_intact(), "a buffer changed, or was not pinned, during its transfer"
        self.ended = True


class LateLink:
    lag = 5  # a transfer ends when it has been asked about this often, or is waited for

    def __init__(self, device):
        self.pinned, self.transfers, self.sizes, self.threads, self.pins = {}, [], [], set(), 0

    def pin(self, address, size):
        assert address not in self.pinned
        self.threads.add(threading.current_thread())
        self.pinned[address] = size
        self.pins += 1
        return lambda: self.threads.add(threading.current_thread()) or self.pinned.pop(address)

    def send(self, buffer):
        assert all(transfer.is_intact() for transfer in self.under_way()), "a buffer was reused during its transfer"
        self.threads.add(threading.current_thread())
        self.transfers.append(LateTransfer(self, buffer))
        self.sizes.append(len(buffer))
        return self.transfers[-1]

    def under_way(self):
        return [transfer for transfer in self.transfers if not transfer.ended]

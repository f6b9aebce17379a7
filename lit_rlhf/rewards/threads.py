"""Threads for users' code."""

import threading
from collections.abc import Callable

import torch


def start_daemon(run: Callable[[], None]) -> threading.Thread:
    """On this thread's GPU. A new thread's is the first, where every rank's `.cuda()` would then land."""
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def on_device() -> None:
        torch.cuda.set_device(device)  # which does nothing with −1
        run()

    thread = threading.Thread(target=on_device, daemon=True)
    thread.start()
    return thread

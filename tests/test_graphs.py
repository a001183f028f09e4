"""What happens when a CUDA graph cannot be captured, with stand-ins for CUDA."""

from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch

from forerun.backends.torch.graphs import Graphs


@pytest.mark.parametrize("error", [RuntimeError("capture was invalidated"), torch.OutOfMemoryError("out of memory")])
def test_a_failed_capture_falls_back_to_plain_calls(monkeypatch, caplog, error):
    streams, attempts = ["usual"], []

    @contextmanager
    def capture(graph, **options):
        attempts.append(graph)
        streams.append("the capture's")
        yield
        raise error

    stand_ins = {
        "device": nullcontext,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda mode: None,
        "current_stream": lambda: streams[-1],
        "set_stream": streams.append,
        "CUDAGraph": object,
        "graph": capture,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    graphs = Graphs(torch.device("cpu"))
    graphs._pool = object()
    for values in ([1, 2], [3, 4], [5, 6, 7]):
        (doubled,) = graphs.run("double", lambda given: (2 * given["values"],), {"values": np.array(values)})
        assert doubled.tolist() == [2 * value for value in values]
    assert (len(attempts), graphs.failures, streams[-1]) == (1, 1, "usual")
    assert caplog.text.count(f"cannot be CUDA graphs, so they are slower: {error}") == 1

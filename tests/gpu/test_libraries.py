"""GPU arrays of other libraries than torch, which come through DLPack."""

import mapc
import numpy
import pytest
import torch
from machine import IS_STAND_IN

pytestmark = pytest.mark.skipif(IS_STAND_IN, reason="it needs a real GPU")

TRANSPOSE = mapc.compile("a -> b: transpose")
VALUES = numpy.arange(300 * 70, dtype=numpy.float32).reshape(300, 70)


def test_a_call_follows_the_work_on_cupys_stream():
    cupy = pytest.importorskip("cupy")
    values, late, out = cupy.asarray(VALUES), cupy.zeros((300, 70), "float32"), cupy.zeros((70, 300), "float32")
    # A first call allocates, which may wait for the device and hide a missing wait.
    TRANSPOSE.apply({"w": late}, out={"w": out})
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(5 * 10**8)
        late[...] = values
        TRANSPOSE.apply({"w": late}, out={"w": out})
        assert (out.get() == VALUES.T).all()


def test_jaxs_arrays_are_read_and_filling_them_is_warned_of(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    array = jax.device_put(VALUES, jax.devices("gpu")[0])
    assert (TRANSPOSE.apply({"w": array + 1})["w"] == VALUES.T + 1).all()
    with pytest.warns(mapc.MapcWarning, match="immutable"):
        TRANSPOSE.apply({"w": numpy.zeros((70, 300), numpy.float32)}, out={"w": array})

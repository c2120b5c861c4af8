"""Data that is already on the GPU: DLPack, the CUDA array interface and PyTorch."""

import tracemalloc

import numpy as np
import pytest

import mgknn
from tests.datasets import gaussian, rows_and_queries
from tests.oracle import assert_identical
from tests.search.test_gpu import cp

pytestmark = pytest.mark.gpu
__all__ = ["cp"]

X, Q = rows_and_queries(gaussian, 0, 3000, 32)
#: About a tenth of a second on the GPU, for which a search that does not wait reads zeros.
CYCLES = 200_000_000


class Packed:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class Interface:
    def __init__(self, array):
        self._array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def expected():
    return mgknn.Index.build(X, device="gpu").search(Q, 5)


def on_host(found):
    return [array.get() for array in found]


@pytest.mark.parametrize("wrap", [Packed, Interface])
def test_either_protocol(cp, expected, wrap):
    for rows in cp.asarray(X), cp.asfortranarray(cp.asarray(X)):
        found = mgknn.Index.build(wrap(rows)).search(wrap(cp.asarray(Q)), 5)
        assert_identical(on_host(found), expected)


@pytest.mark.parametrize(("given", "kept"), [("f4", "f8"), ("f8", "f4")])
def test_an_upsert_of_another_type_keeps_subnormal_values(cp, given, kept):
    rows = np.float32([[1e-40], [0]]).astype(given)
    index = mgknn.Index.create(1, "manhattan", dtype=kept, device="gpu")
    index.upsert(cp.asarray(rows))
    assert index.search(np.zeros((1, 1)), 2)[1].tolist() == [[1, 0]]


def test_a_subnormal_value_is_not_taken_for_a_bit_that_is_unset(cp):
    rows = cp.asarray(np.float32([[1e-40]]))
    with pytest.raises(ValueError, match="cannot hold"):
        mgknn.Index.build(np.ones((2, 1), bool), "hamming", device="gpu").upsert(rows)
    with pytest.raises(ValueError, match="cannot hold"):
        mgknn.Index.build(np.uint8([[1]]), "hamming", packed=True, device="gpu").search(rows, 1)


def test_the_stream_that_the_interface_names_is_waited_for(cp, expected):
    source = f"""extern "C" __global__ void wait() {{
        for (long long start = clock64(); clock64() - start < {CYCLES};);
    }}"""
    wait, index = cp.RawKernel(source, "wait"), mgknn.Index.build(X, device="gpu")
    queries, late = cp.asarray(Q), cp.zeros(Q.shape, Q.dtype)
    index.search(queries, 5)
    cp.cuda.Device().synchronize()
    with cp.cuda.Stream(non_blocking=True) as stream:
        wait((1,), (1,), ())
        late[:] = queries
        wrapped = Interface(late)
    assert wrapped.__cuda_array_interface__["stream"] == stream.ptr
    assert_identical(on_host(index.search(wrapped, 5)), expected)


def test_pytorchs_stream_is_waited_for(torch, expected):
    index, queries = mgknn.Index.build(X, device="gpu"), torch.from_numpy(Q).cuda()
    late = torch.zeros_like(queries)
    index.search(queries, 5)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(CYCLES)
        late.copy_(queries)
        found = index.search(late, 5)
    assert_identical(on_host(found), expected)


def test_pytorch_tensors(cp, torch, expected):
    rows, queries = torch.from_numpy(X), torch.from_numpy(Q)
    for given in (
        rows,
        rows.pin_memory(),
        rows.cuda().requires_grad_(),
        rows.cuda().T.contiguous().T,
    ):
        index = mgknn.Index.build(given, device="gpu")
        assert_identical(index.search(queries, 5), expected)
        assert_identical(on_host(index.search(queries.cuda(), 5)), expected)
    for narrow in rows.cuda().half(), rows.cuda().bfloat16():
        wanted = mgknn.Index.build(narrow.float().cpu().numpy(), device="gpu").search(Q, 5)
        assert_identical(mgknn.Index.build(narrow).search(Q, 5), wanted)
    labels = torch.arange(len(X)).cuda() % 3
    assert mgknn.KNeighborsClassifier(1).fit(rows.cuda(), labels).score(rows.cuda(), labels) == 1


def test_a_tensor_makes_no_trip_through_the_host(cp, torch):
    rows = torch.randn(2**17, 128, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    mgknn.Index.build(rows).search(rows[:10], 1)
    tracemalloc.start()
    try:
        positions = mgknn.Index.build(rows).search(rows, 1)[1]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (positions.get().ravel() == np.arange(len(rows))).all()
    assert peak < rows.numel() * 4 / 8

"""Other libraries' exact float32 search. Each takes CuPy rows and k, and returns a function from
queries to positions, or raises ImportError."""


def pytorch(X, k):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    rows = torch.as_tensor(X, device="cuda")
    norms = rows.square().sum(1)

    def search(Q):
        # 4 GiB of scores at a time.
        batches = torch.as_tensor(Q, device="cuda").split(max(1, 2**30 // len(rows)))
        scores = (torch.addmm(norms, batch, rows.T, alpha=-2) for batch in batches)
        return torch.cat([score.topk(k, largest=False).indices for score in scores])

    return search


def flashlib(X, k):
    import torch
    from flashlib import flash_knn

    rows = torch.as_tensor(X, device="cuda")
    return lambda Q: flash_knn(torch.as_tensor(Q, device="cuda"), rows, k)[1]


def cuml(X, k):
    from cuml.neighbors import NearestNeighbors

    model = NearestNeighbors(n_neighbors=k, algorithm="brute", output_type="cupy").fit(X)
    return lambda Q: model.kneighbors(Q)[1]


def faiss(X, k):
    from faiss import GpuIndexFlatL2, StandardGpuResources

    index = GpuIndexFlatL2(StandardGpuResources(), X.shape[1])
    index.add(X.get())
    return lambda Q: index.search(Q.get(), k)[1]


PEERS = {"FlashLib": flashlib, "PyTorch": pytorch, "cuML": cuml, "faiss": faiss}

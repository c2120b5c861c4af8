"""Make the cases of real embeddings, on a GPU. It needs torch and transformers.

    python benchmarks/embeddings.py CASE [--model FOLDER]

The text is the installed Python packages' own source, in distinct passages of four lines, so it
depends on what is installed. Queries come from files that gave no rows. Vectors have unit length.
"""

import argparse
import os
import sysconfig
import zlib
from pathlib import Path

import numpy as np

ROWS, QUERIES, TOKENS = 2**20, 10_240, 64
MODELS = {  # and the type in which each runs
    "R": ("sentence-transformers/all-MiniLM-L6-v2", "float16"),
    "S": ("sentence-transformers/paraphrase-albert-small-v2", "bfloat16"),
}
FOLDER = Path(os.environ.get("MGKNN_CASES", Path(__file__).parents[1] / "build" / "cases"))


def passages():
    root, seen, rows, queries = Path(sysconfig.get_paths()["purelib"]), set(), [], []
    files = sorted(root.rglob("*.py"), key=lambda p: zlib.crc32(str(p.relative_to(root)).encode()))
    for number, path in enumerate(files):
        lines = [line.strip() for line in path.read_text(errors="replace").splitlines()]
        lines = [line for line in lines if len(line) > 8][:4000]
        for start in range(0, len(lines), 4):
            if (text := " ".join(lines[start : start + 4])[:300]) not in seen:
                seen.add(text)
                (rows if number % 25 else queries).append(text)
        if len(rows) >= ROWS:
            chosen = np.random.default_rng(0).permutation(len(queries))[:QUERIES]
            return rows[:ROWS], [queries[i] for i in chosen]
    raise SystemExit(f"The installed packages have only {len(rows):,} passages of {ROWS:,}.")


def make(case, source=None):
    import torch
    from tokenizers import Tokenizer
    from transformers import AutoModel
    from transformers.utils import cached_file

    name, dtype = MODELS[case]
    tokenizer = Tokenizer.from_file(cached_file(source or name, "tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    model = AutoModel.from_pretrained(source or name, dtype=getattr(torch, dtype)).cuda().eval()

    @torch.no_grad()
    def embed(texts):
        ids = torch.from_numpy(np.array([e.ids for e in tokenizer.encode_batch_fast(texts)])).cuda()
        states = model(input_ids=ids, attention_mask=ids > 0).last_hidden_state.float()
        return torch.nn.functional.normalize((states * (ids > 0)[..., None]).sum(1))

    (FOLDER / case).mkdir(parents=True, exist_ok=True)
    for file, texts in zip(["rows", "queries"], passages(), strict=True):
        parts = [embed(texts[start : start + 8192]) for start in range(0, len(texts), 8192)]
        np.save(FOLDER / case / file, torch.cat(parts).cpu().numpy())


def load(case):
    """Its rows and queries, which are made if they are not there."""
    if not (FOLDER / case / "queries.npy").exists():
        make(case)
    return [np.load(FOLDER / case / f"{file}.npy") for file in ("rows", "queries")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", choices=MODELS)
    parser.add_argument("--model", help="a folder with the model, in place of a download")
    options = parser.parse_args()
    make(options.case, options.model)

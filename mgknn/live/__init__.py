"""An index that changes: its loaded segments and its writer. It knows nothing of Dask."""

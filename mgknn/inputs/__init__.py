"""Arrays, frames and Dask collections in; checked blocks of rows out."""

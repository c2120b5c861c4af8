"""What the four kinds of process share: messages, calls, transports, and Dask's internals."""

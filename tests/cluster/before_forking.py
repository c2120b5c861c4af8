"""The fork server imports this last. It does once what each worker would otherwise repeat."""

import gc

from distributed.versions import get_versions

get_versions()
# A full collection in a worker would copy every page that holds an imported object.
gc.freeze()

"""Moving partial results between devices: the rule, NCCL groups, and UCX's device buffers."""

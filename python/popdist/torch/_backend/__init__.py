"""The `torch.distributed` backend. `_popdist_torch` registers it."""

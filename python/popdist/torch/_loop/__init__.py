"""The parts of `popdist.torch.Job`."""

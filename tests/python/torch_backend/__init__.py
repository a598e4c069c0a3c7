"""The torch.distributed backend. A package, so that the ranks can import its helpers."""

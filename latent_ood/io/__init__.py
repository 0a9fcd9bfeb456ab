"""The door. Files, tables, tensors and images are checked and converted here, once; all below sees checked arrays."""

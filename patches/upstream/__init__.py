"""Patches for faults in other libraries. Each names its fault, and the release that ends it where there is one."""

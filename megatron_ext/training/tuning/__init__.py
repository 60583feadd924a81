"""Checking and timing the attention kernels and the fast paths on the device."""

"""Running a CopyPlan: the kernel, and getting stored bytes to it from disks, stores and caches."""

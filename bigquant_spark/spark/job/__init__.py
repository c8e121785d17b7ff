"""The scoring job and its output directory: the lock, the manifest and the commit protocol of docs/job.md."""

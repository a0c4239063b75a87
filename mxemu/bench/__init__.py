"""What `mxemu bench` measures: ratios of times from one run, and what a new process needs."""

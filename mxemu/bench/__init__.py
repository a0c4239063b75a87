"""What `mxemu bench` measures. Every figure is a ratio of two times from the same run."""

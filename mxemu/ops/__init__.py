"""The public calls: the one place where users' arrays are checked and converted."""

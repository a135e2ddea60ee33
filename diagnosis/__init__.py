"""What can go wrong in a run, with a folder for each trouble. Start at `finding`. A folder's
`rule.py` runs in the training process, and its `search*.py` read the store for `why`."""

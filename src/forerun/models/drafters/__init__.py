"""The files of trained drafters and decision heads. The drafters' networks are in `nn/drafters/`."""

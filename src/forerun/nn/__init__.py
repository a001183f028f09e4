"""Networks, each described once over a small set of ops. Nothing here reads a file or does arithmetic."""

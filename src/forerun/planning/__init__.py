"""The drafter behind `auto`, which drafts only what raises tokens per second. Start reading at planner.py."""

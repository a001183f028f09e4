"""The recent rate of decoding, by which the planner turns seconds into tokens."""

_FADING = 0.9  # the averages cover the last ten or so steps
_PREFILL_ROWS = 16  # a pass with this many rows besides its trees is taken to hold a prefill
_MOST_PREFILL_SHARE = 0.6  # a prefill ends, so some of the coming passes will be without one
_LEAST_SPEED_UP = 0.75  # this bounds the surcharge on time, so that drafting can recover from a bad stretch
_MOST_DRAFT_PASSES = 2  # drafting that takes more plain passes than this is a prefill or a hiccup, and will not recur


class Throughput:
    """Time is averaged in plain passes, not in seconds, so that a change of load or batch size does not distort it."""

    def __init__(self) -> None:
        self._recent_tokens = 1.0  # for each request
        self._recent_passes = 1.0
        self._prefill_share = 0.0  # of recent passes, those that held a prefill too

    def tokens_per_second(self, batch: int, plain_seconds: float, row_seconds: float) -> float:
        """What a second is worth to this batch. `row_seconds` is the cost of a row in a pass that is full."""
        # A token that would have come in a prefill's pass anyway saves only its row, not a whole pass.
        beside_prefill = min(plain_seconds, batch * row_seconds)
        prefill_share = min(self._prefill_share, _MOST_PREFILL_SHARE)
        usual_seconds = plain_seconds + prefill_share * (beside_prefill - plain_seconds)

        speed_up = self._recent_tokens / self._recent_passes
        # If drafting has been losing time, the estimates behind it are too optimistic, so time is priced higher.
        tokens_per_pass = speed_up if speed_up > 1 else max(speed_up, _LEAST_SPEED_UP) ** -2
        return tokens_per_pass * batch / usual_seconds

    def record_other_rows(self, rows: int) -> None:
        has_prefill = 1.0 if rows >= _PREFILL_ROWS else 0.0
        self._prefill_share += (1 - _FADING) * (has_prefill - self._prefill_share)

    def record_step(self, tokens: float, pass_seconds: float, draft_seconds: float, plain_seconds: float) -> None:
        """`tokens` is the mean number that the step gave to a request."""
        seconds = pass_seconds + min(draft_seconds, _MOST_DRAFT_PASSES * plain_seconds)
        self._recent_tokens = _FADING * self._recent_tokens + tokens
        self._recent_passes = _FADING * self._recent_passes + seconds / plain_seconds

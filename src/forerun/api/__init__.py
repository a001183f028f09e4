"""Clients' APIs, without the HTTP.

    a client's body --translate--> GenerationRequest --Call--> TokenEvents and a Result --Writer--> the client's reply

The middle is neutral: `request`, `call` and `events`. The two ends belong to a dialect, such as `openai/`.
`dialect` says what a dialect must give, and `registry` lists them.
"""

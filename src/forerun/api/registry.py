"""The dialects that the server speaks. Nothing in `server/` names one."""

from forerun.api.openai.routes import OPENAI

DIALECTS = (OPENAI,)
"""The first also words the errors of routes that belong to none, such as /metrics."""

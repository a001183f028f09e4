"""What `--ray` and `--replicas` ask for. It does not import Ray."""

from dataclasses import dataclass
from importlib.util import find_spec

from forerun.errors import ForerunError, check_integer

LOCAL = "local"


@dataclass(frozen=True)
class Spread:
    address: str
    replicas: int | None = None

    def __post_init__(self) -> None:
        if self.replicas is not None:
            check_integer("--replicas", self.replicas, 1, 4096)
        if not self.address.strip() or self.address.startswith("ray://"):
            raise ForerunError(
                f"--ray takes local, auto or HOST:PORT, on one of the cluster's nodes, not {self.address!r}"
            )
        if not find_spec("ray"):
            raise ForerunError("--ray needs Ray: install forerun[ray]")

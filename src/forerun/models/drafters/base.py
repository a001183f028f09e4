"""A drafter's network is written once, over operations that each back end and the trainer supply."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from forerun.errors import check_integer
from forerun.models.config import Config

Array = Any
"""[rows, width], of PyTorch or on a tape. Both add, multiply and slice columns alike."""

Shapes = dict[str, tuple[int, ...]]
Settings = Mapping[str, Any]
HEAD = "lm_head"
DEEPEST = 16


class Arithmetic(Protocol):
    """A name stands for the tensor `name.weight`, and for `name.bias` if there is one."""

    def linear(self, rows: Array, name: str) -> Array: ...

    def norm(self, rows: Array, name: str, epsilon: float) -> Array:
        """By the root mean square of each run as long as the weight. With no name, of the row, unweighted."""

    def embed(self, tokens: Any, name: str = "") -> Array:
        """From the target's table, unless the drafter has one of this name."""

    def join(self, *parts: Array) -> Array: ...

    def silu(self, rows: Array) -> Array: ...

    def gelu(self, rows: Array) -> Array: ...


class Memory(Protocol):
    """The keys and values that the rows of one call may see. It turns queries and keys by their positions."""

    def remember(self, layer: int, keys: Array, values: Array) -> None: ...

    def attend(self, layer: int, queries: Array, keys: Array, values: Array, mutual: bool = False) -> Array:
        """With `mutual`, the rows of a block all see each other."""


class Network(ABC):
    """Say that the target has read a text up to its last token, the root.

    The root's row is a `step` from the target's fused states one position back, and gives the first guess. Each
    guess's row is a step from its parent's. What `remember` has kept of earlier positions is there to attend to.
    """

    kind: str
    taps: Sequence[int]  # state n enters the target's layer n, and the one after the last has had the final norm
    shapes: Shapes  # of its own weights, without heads and tables
    width: int  # that its heads take
    attention: Config | None = None
    tables: Sequence[str] = ()  # of embeddings, which a checkpoint may have
    spare_tensors = ""  # a pattern for those that a checkpoint may hold without their being used
    depth = DEEPEST
    shift = 1  # a position's states go with the token this far on
    block = 1  # rows of the root's step. With more than one, that step gives every guess
    exits_early = False  # each row starts from the target's states of its own token, not from its parent's row
    ignores_guesses = False  # its guesses at one depth do not depend on those before
    differs_by_depth = False

    def fuse(self, a: Arithmetic, states: Array) -> Array:
        """Takes the target's states side by side."""
        return states

    def remember(self, a: Arithmetic, memory: Memory, fused: Array, tokens: Any) -> None:  # noqa: B027
        """Stores the keys and values of positions that give no guess."""

    @abstractmethod
    def step(self, a: Arithmetic, memory: Memory, state: Array, tokens: Any, depth: int) -> Array: ...

    @abstractmethod
    def read_out(self, a: Arithmetic, state: Array, depth: int) -> Array:
        """What the head takes."""

    def head(self, depth: int) -> str:
        """If a checkpoint has no tensor of this name, the target's head stands in."""
        return HEAD

    def block_of(self, root: int) -> list[int]:
        """The tokens of the root's step. The last `depth` of a block give its guesses."""
        return [root]

    @property
    def heads(self) -> list[str]:
        return list(dict.fromkeys(map(self.head, range(self.depth))))


def size(settings: Settings, key: str, default: int | None = None, most: int = 2**20) -> int:
    return check_integer(key, default if settings.get(key) is None else settings[key], 1, most)


def matrix(name: str, outputs: int, inputs: int, bias: bool = False) -> Shapes:
    return {f"{name}.weight": (outputs, inputs), **({f"{name}.bias": (outputs,)} if bias else {})}


def norms(width: int, *names: str) -> Shapes:
    return {f"{name}.weight": (width,) for name in names}
